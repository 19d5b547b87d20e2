"""Tells the service's failures from a sandbox's own."""

import functools
from collections.abc import Callable
from typing import Any

import httpx
import msgspec
from e2b import (
    CommandExitException,
    ConnectionConfig,
    FileNotFoundException,
    InvalidArgumentException,
    ServiceBusyException,
)
from e2b.envd.rpc import is_transport_failure

from ._calls import Call, Request, run, run_async, segment, send
from .errors import InfrastructureError
from .models import Ending

# These need no question to the node.
_PLAIN = (CommandExitException, FileNotFoundException, InvalidArgumentException, TypeError, ValueError)


def ending_of(sandbox_id: str) -> Call[Ending | None]:
    reply = yield from send(Request("GET", f"/sandboxes/{segment(sandbox_id)}/ending"), 404, 409)
    return msgspec.json.decode(reply.content, type=Ending) if reply.is_success else None


def blame(sandbox_id: str, error: Exception) -> Call[None]:
    """Raises if an error is the service's fault. Where a guest could have worded it, the node has to agree."""
    if isinstance(error, _PLAIN) or isinstance(error, InfrastructureError) and error.ending:
        return
    try:
        reply = yield from send(Request("GET", f"/sandboxes/{segment(sandbox_id)}"), 404)
        ending = None if reply.is_success else (yield from ending_of(sandbox_id))
    except ServiceBusyException as absence:  # as a gateway answers for a node that is away
        raise InfrastructureError(str(absence)) from error
    if ending and ending.infrastructure:
        raise InfrastructureError(f"sandbox {sandbox_id} has failed ({ending.reason}): {ending.message}", ending)
    info = reply.json()
    broken = isinstance(error, httpx.TransportError) or is_transport_failure(error)
    unwoken = info.get("idle") and "The sandbox could not be resumed" in str(error)
    if unwoken or (broken and info.get("state") == "running") or getattr(error, "status_code", 0) in (500, 502, 504):
        raise InfrastructureError(f"a call to sandbox {sandbox_id} has failed: {error!r}") from error


def guard(method: Callable[..., Any], config: ConnectionConfig, sandbox_id: str) -> Callable[..., Any]:
    @functools.wraps(method)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except Exception as error:
            run(config, blame(sandbox_id, error))
            raise

    return guarded


def guard_async(method: Callable[..., Any], config: ConnectionConfig, sandbox_id: str) -> Callable[..., Any]:
    @functools.wraps(method)
    async def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return await method(*args, **kwargs)
        except Exception as error:
            await run_async(config, blame(sandbox_id, error))
            raise

    return guarded

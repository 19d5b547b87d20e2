"""Tells the service's failures from a sandbox's own."""

import functools
from collections.abc import Callable
from typing import Any

import msgspec
from e2b import CommandExitException, ConnectionConfig, FileNotFoundException, InvalidArgumentException

from ._calls import Call, Request, run, run_async, segment, send
from .errors import InfrastructureError
from .models import Ending

# These need no question to the node.
_PLAIN = (CommandExitException, FileNotFoundException, InvalidArgumentException, TypeError, ValueError)


def ending_of(sandbox_id: str) -> Call[Ending | None]:
    reply = yield from send(Request("GET", f"/sandboxes/{segment(sandbox_id)}/ending"), 404, 409)
    return msgspec.json.decode(reply.content, type=Ending) if reply.is_success else None


def blame(sandbox_id: str, error: Exception) -> Call[None]:
    """Raises if an error may be the service's fault."""
    if isinstance(error, _PLAIN) or isinstance(error, InfrastructureError) and error.ending:
        return
    if (ending := (yield from ending_of(sandbox_id))) and ending.infrastructure:
        raise InfrastructureError(f"sandbox {sandbox_id} has failed ({ending.reason}): {ending.message}", ending)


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

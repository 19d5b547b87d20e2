"""Lets a call be written once, and be both blocking and async.

A Call is a generator that yields requests, and pauses in seconds. It is sent each reply, or thrown the failure.
"""

import asyncio
import functools
import time
from collections.abc import Callable, Coroutine, Generator, Mapping
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar
from urllib.parse import quote, urlencode

import httpx
import msgspec
from e2b import ConnectionConfig, NotFoundException, SandboxException
from e2b.api import client_async, client_sync, handle_api_exception

from .errors import InfrastructureError

P = ParamSpec("P")
T = TypeVar("T")


@dataclass
class Request:
    method: str
    path: str
    query: Mapping[str, Any] = field(default_factory=dict)
    body: Mapping[str, Any] | None = None
    long: bool = False  # it may take a day, whatever request_timeout says

    def arguments(self, config: ConnectionConfig) -> dict[str, Any]:
        return {
            "method": self.method,
            "url": self.path,
            "params": _given(self.query),
            "json": None if self.body is None else _given(self.body),
            "timeout": 86400 if self.long else config.request_timeout,
        }


def _given(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


Call = Generator[Request | float, Any, T]


class Configured(Protocol):
    @property
    def connection_config(self) -> ConnectionConfig: ...


S = TypeVar("S", bound=Configured)


def run(config: ConnectionConfig, call: Call[T]) -> T:
    client = client_sync.get_api_client(config).get_httpx_client()  # on the SDK's shared connections
    try:
        step = next(call)
        while True:
            reply = None
            try:
                if isinstance(step, Request):
                    reply = client.request(**step.arguments(config))
                else:
                    time.sleep(step)
            except httpx.TransportError as error:
                step = call.throw(error)
            else:
                step = call.send(reply)
    except StopIteration as end:
        result: T = end.value
        return result


async def run_async(config: ConnectionConfig, call: Call[T]) -> T:
    client = client_async.get_api_client(config).get_async_httpx_client()
    try:
        step = next(call)
        while True:
            try:
                reply = await (
                    client.request(**step.arguments(config)) if isinstance(step, Request) else asyncio.sleep(step)
                )
            except httpx.TransportError as error:
                step = call.throw(error)
            else:
                step = call.send(reply)
    except StopIteration as end:
        result: T = end.value
        return result


def blocking(call: Callable[Concatenate[S, P], Call[T]]) -> Callable[Concatenate[S, P], T]:
    @functools.wraps(call)
    def method(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run(self.connection_config, call(self, *args, **kwargs))

    return method


def awaitable(call: Callable[Concatenate[S, P], Call[T]]) -> Callable[Concatenate[S, P], Coroutine[Any, Any, T]]:
    @functools.wraps(call)
    async def method(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await run_async(self.connection_config, call(self, *args, **kwargs))

    return method


def send(request: Request, *expected: int) -> Call[httpx.Response]:
    """Raises unless the answer is a success, or has an expected status."""
    try:
        reply: httpx.Response = yield request
    except httpx.TransportError as error:
        raise InfrastructureError(f"the node does not answer: {error!r}") from error
    if reply.is_success or reply.status_code in expected:
        if absent := reply.headers.get("Aenv-Unreachable-Node"):
            raise InfrastructureError(f"the answer would lack these nodes, which do not answer: {absent}")
        return reply
    refusal = handle_api_exception(reply, NotFoundException if reply.status_code == 404 else SandboxException)
    raise InfrastructureError(str(refusal)) if reply.status_code in (500, 502, 504) else refusal


def ask(answer: type[T], request: Request) -> Call[T]:
    return msgspec.json.decode((yield from send(request)).content, type=answer)


def pages(page: type[T], path: str, query: Mapping[str, Any]) -> Call[list[T]]:
    found, token = [], None
    while True:
        reply = yield from send(Request("GET", path, {**query, "nextToken": token}, long=True))
        found.append(msgspec.json.decode(reply.content, type=page))
        if not (token := reply.headers.get("X-Next-Token")):
            return found


def segment(name: str) -> str:
    return quote(name, safe="")


def matching(metadata: Mapping[str, str] | None) -> dict[str, Any]:
    """Encodes a filter twice, as the SDK does."""
    return {"metadata": urlencode({segment(key): segment(value) for key, value in (metadata or {}).items()}) or None}

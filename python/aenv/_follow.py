"""Makes one stream of a command's events out of the many that pauses and restarts of the node cut it into."""

import asyncio
import json
import time
import uuid
from base64 import b64encode
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, closing
from datetime import UTC, datetime
from typing import Any

from connectrpc.client import ResponseMetadata
from connectrpc.code import Code
from connectrpc.errors import ConnectError
from e2b import ConnectionConfig, ServiceBusyException
from e2b.envd.process import process_pb as pb
from e2b.envd.rpc import is_transport_failure

from ._calls import Call, Request, run, run_async, segment, send
from ._failures import blame
from .errors import InfrastructureError

OFFSET = "Aenv-Output-Offset"
PATIENCE = 600.0  # seconds for which a running sandbox, or its node, may be out of reach
FIRST_PAUSE = 0.02
BROKEN = (Code.UNAVAILABLE, Code.ABORTED, Code.CANCELED, Code.INTERNAL, Code.UNKNOWN)


class Command:
    """How far a command has been followed."""

    def __init__(self, sandbox_id: str, request: Any, headers: dict[str, str], timeout_ms: int | None) -> None:
        self.sandbox_id, self.request, self.headers = sandbox_id, request, headers
        self.deadline = time.monotonic() + (timeout_ms / 1000 if timeout_ms else float("inf"))
        self.started = self.ended = False
        self.again = request
        if isinstance(request, pb.StartRequest):  # after a rollback, its PID may be another command's
            request.tag = uuid.uuid4().hex
            self.again = pb.ConnectRequest.from_json(json.dumps({"process": {"tag": request.tag}}))
        self.doubt: ConnectError | None = None  # what broke a start that may have been served
        self.received = 0
        self.seen, self.pause = time.monotonic(), FIRST_PAUSE

    def open(self, rpc: Any) -> Any:
        left = self.deadline - time.monotonic()
        timeout_ms = None if left == float("inf") else max(1, round(left * 1000))
        if isinstance(self.request, pb.StartRequest):
            return rpc.start(self.request, headers=self.headers, timeout_ms=timeout_ms)
        return rpc.connect(self.request, headers={**self.headers, OFFSET: str(self.received)}, timeout_ms=timeout_ms)

    def begin(self, first: Any, reply: ResponseMetadata) -> Iterator[Any]:
        """Takes the first event of a stream, and yields what the caller is to see of that."""
        if first is None:
            return
        self.pause = FIRST_PAUSE
        if not self.started:
            self.started, self.request, self.doubt = True, self.again, None
            yield first
        at = int(reply.headers.get(OFFSET, str(self.received)))
        lost, self.received = at - self.received, at
        if lost > 0:
            note = f"\n[aenv: {lost} bytes of output were lost while the command was out of reach]\n".encode()
            yield pb.ConnectResponse.from_json(json.dumps({"event": {"data": {"stderr": b64encode(note).decode()}}}))

    def count(self, frame: Any) -> Any:
        event = frame.event.event
        if event.field == "data":
            self.received += len(event.value.output.value)
        self.ended = event.field == "end"
        return frame

    def mend(self, error: ConnectError) -> Call[None]:
        """Returns when it is time to open the next stream, or raises. It never resumes the sandbox."""
        starting = isinstance(self.request, pb.StartRequest)
        if error.code not in BROKEN or starting and not is_transport_failure(error):
            raise self.doubt or error
        if starting and type(error.__cause__) is not ConnectionError:  # it was sent, so it is never started again
            self.request, self.doubt = self.again, error
        if self.pause == FIRST_PAUSE:  # a quiet command is within reach too
            self.seen = time.monotonic()
        while True:
            yield self.pause
            self.pause, now = min(1.0, 2 * self.pause), time.monotonic()
            try:
                reply = yield from send(Request("GET", f"/sandboxes/{segment(self.sandbox_id)}"), 404)
            except (InfrastructureError, ServiceBusyException) as absence:
                if now < min(self.deadline, self.seen + PATIENCE):
                    continue
                raise InfrastructureError(f"a command could not be followed: {absence}") from error
            if not reply.is_success:
                yield from blame(self.sandbox_id, error)
                raise error
            info = reply.json()
            running = info["state"] == "running"
            if now > self.deadline:
                raise ConnectError(Code.DEADLINE_EXCEEDED, "the command was out of reach until its timeout") from error
            elif running and now < self.seen + PATIENCE:
                return
            elif running or datetime.fromisoformat(info["endAt"]) < datetime.now(UTC):
                raise error
            self.seen = now


def _cut_short() -> ConnectError:
    return ConnectError(Code.UNAVAILABLE, "the stream ended before its command")


def follow(rpc: Any, config: ConnectionConfig, command: Command) -> Iterator[Any]:
    while True:
        try:
            with closing(command.open(rpc)) as events:
                with ResponseMetadata() as reply:
                    first = next(events, None)
                yield from command.begin(first, reply)
                yield from map(command.count, events)
            raise _cut_short()
        except ConnectError as error:
            if command.ended:
                return
            run(config, command.mend(error))


async def follow_async(rpc: Any, config: ConnectionConfig, command: Command) -> AsyncIterator[Any]:
    while True:
        try:
            async with aclosing(command.open(rpc)) as events:
                with ResponseMetadata() as reply:
                    first = await anext(events, None)
                for frame in command.begin(first, reply):
                    yield frame
                async for frame in events:
                    yield command.count(frame)
            raise _cut_short()
        except ConnectError as error:
            if isinstance(error.__cause__, asyncio.CancelledError):
                raise
            elif command.ended:
                return
            await run_async(config, command.mend(error))


class Following:
    """Stands in for the SDK's client of a guest's processes."""

    def __init__(self, rpc: Any, config: ConnectionConfig, sandbox_id: str, follow: Callable[..., Any]) -> None:
        self._rpc, self._config, self._sandbox_id, self._follow = rpc, config, sandbox_id, follow

    def start(self, request: Any, *, headers: dict[str, str], timeout_ms: int | None) -> Any:
        return self._follow(self._rpc, self._config, Command(self._sandbox_id, request, headers, timeout_ms))

    connect = start

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rpc, name)

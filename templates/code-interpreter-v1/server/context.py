"""A context runs one call at a time, and replaces its kernel when that has died."""

import asyncio
import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

from bash_kernel import BashKernel
from kernel import Emit, Env, Kernel, KernelDied, error
from python_kernel import PythonKernel

LANGUAGES: dict[str, Callable[[], Kernel]] = {"python": PythonKernel, "bash": BashKernel}
INTERRUPT_EVERY = 5  # seconds


@dataclass
class Call:
    code: str
    sandbox_env: Env
    env: Env
    emit: Emit
    abandoned: asyncio.Event = field(default_factory=asyncio.Event)


class Context:
    def __init__(self, language: str, cwd: str) -> None:
        self.id, self.language, self.cwd = str(uuid.uuid4()), language, cwd
        self._turn = asyncio.Lock()
        self._kernel: Kernel | None = None
        self._env: Env = {}  # as last given to the kernel
        self._killed = self._removed = False

    def describe(self) -> dict[str, str]:
        return {"id": self.id, "language": self.language, "cwd": self.cwd}

    async def start(self, sandbox_env: Env) -> None:
        """Returns once it has a fresh kernel. Code that was running is killed."""
        await self._kill()
        async with self._turn:
            await self._ready(sandbox_env)

    async def remove(self) -> None:
        self._removed = True
        await self._kill()
        async with self._turn:
            await self._close()

    async def execute(self, call: Call) -> None:
        async with self._turn:
            try:
                kernel = await self._ready(call.sandbox_env)
                await self._set_env(kernel, {**os.environ, **call.sandbox_env, **call.env}, call.emit)
                if not call.abandoned.is_set():
                    await run_until_abandoned(kernel, call)
            except (KernelDied, OSError) as cause:
                call.emit(error("KernelDied", "the context was restarted or removed" if self._killed else str(cause)))
                await self._close()

    async def _ready(self, sandbox_env: Env) -> Kernel:
        if self._kernel and (self._killed or not await self._kernel.alive()):
            await self._close()
        if not self._kernel and not self._removed:
            self._killed, self._env = False, {**os.environ, **sandbox_env}
            self._kernel = LANGUAGES[self.language]()
            try:
                await self._kernel.start(self.cwd, dict(self._env))
            except BaseException:
                await self._close()
                raise
        if not self._kernel:
            raise KernelDied("the context was removed")
        return self._kernel

    async def _set_env(self, kernel: Kernel, env: Env, emit: Emit) -> None:
        """Sends only the differences, so that what the code has set itself stays."""
        if env != self._env:
            changed = {name: value for name, value in env.items() if self._env.get(name) != value}
            await kernel.change_env(changed, [name for name in self._env if name not in env], emit)
            self._env = env

    async def _kill(self) -> None:
        if self._kernel:
            self._killed = True
            await self._kernel.kill()

    async def _close(self) -> None:
        kernel, self._kernel = self._kernel, None
        if kernel:
            await kernel.close()


async def run_until_abandoned(kernel: Kernel, call: Call) -> None:
    async def interrupt() -> None:
        await call.abandoned.wait()
        while True:
            await kernel.interrupt()
            await asyncio.sleep(INTERRUPT_EVERY)

    interrupting = asyncio.create_task(interrupt())
    try:
        await kernel.run(call.code, call.emit)
    finally:
        interrupting.cancel()

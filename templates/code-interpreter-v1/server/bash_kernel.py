"""Bash, as one shell that sources each call's code."""

import asyncio
import codecs
import contextlib
import fcntl
import os
import shlex
import signal
import tempfile
from pathlib import Path
from subprocess import PIPE

from kernel import Emit, Env, Kernel, KernelDied, count, error, output

# Only an interactive shell drops the code at Ctrl-C and lives on. It has pipes and no terminal.
COMMAND = ["bash", "--norc", "--noediting", "+H", "+m", "+o", "history", "-i"]
STATUS_FD = 231  # one that scripts are unlikely to use


class Stream:
    """A pipe from the shell. What arrives between calls is dropped, so that background jobs never block."""

    def __init__(self, name: str) -> None:
        self.emit: Emit | None = None
        self._name = name
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._reader, self.writer = os.pipe()
        os.set_blocking(self._reader, False)
        asyncio.get_running_loop().add_reader(self._reader, self.drain)

    def drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            text = self._decoder.decode(os.read(self._reader, fcntl.fcntl(self._reader, fcntl.F_GETPIPE_SZ)))
            if text and self.emit:
                self.emit(output(self._name, text))

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._reader)
        os.close(self._reader)
        os.close(self.writer)


class BashKernel(Kernel):
    def __init__(self) -> None:
        self._dir = tempfile.TemporaryDirectory(prefix="kernel-")
        self._streams = Stream("stdout"), Stream("stderr")
        self._shell: asyncio.subprocess.Process | None = None
        self._turn = 0
        self._executions = 0

    async def start(self, cwd: str, env: Env) -> None:
        out, err = (stream.writer for stream in self._streams)
        self._shell = await asyncio.create_subprocess_exec(
            *COMMAND, cwd=cwd, env=env, stdin=PIPE, stdout=PIPE, stderr=err, pass_fds=[out], start_new_session=True
        )
        # The shell's first stdout carries the exit statuses from here on.
        self._send(f"exec {STATUS_FD}>&1 >&{out} {out}>&-")
        await self._source("", None)

    async def alive(self) -> bool:
        return self._shell is not None and self._shell.returncode is None

    async def change_env(self, changed: Env, removed: list[str], emit: Emit) -> None:
        commands = [["export", "--", f"{name}={value}"] for name, value in changed.items()]
        commands += [["unset", "-v", "--", name] for name in removed if name.isidentifier()]
        await self._source("".join(f"{shlex.join(words)} || :\n" for words in commands), emit)

    async def run(self, code: str, emit: Emit) -> None:
        self._executions += 1
        emit(count(self._executions))
        if status := await self._source(code, emit):
            emit(error("ExitStatus", str(status)))

    async def _source(self, code: str, emit: Emit | None) -> int:
        script = Path(self._dir.name, "code")
        script.write_text(code, encoding="utf-8")
        self._turn += 1
        for stream in self._streams:
            stream.drain()
            stream.emit = emit
        try:
            # The braces keep the bookkeeping out of `set -x`.
            source = f"builtin source {shlex.quote(str(script))} </dev/null {STATUS_FD}>&-"
            self._send(f"{source}; {{ __aenv_status=$? PS1= PROMPT_COMMAND=; }} 2>/dev/null")
            self._ask_status()
            return await self._read_status()
        finally:
            for stream in self._streams:
                stream.drain()
                stream.emit = None

    def _send(self, line: str) -> None:
        assert self._shell and self._shell.stdin
        self._shell.stdin.write(f"{line}\n".encode())

    def _ask_status(self) -> None:
        self._send(f"{{ builtin echo {self._turn} $__aenv_status >&{STATUS_FD}; }} 2>/dev/null")

    async def _read_status(self) -> int:
        """Returns the code's exit status, or the shell's if the code has ended it."""
        assert self._shell and self._shell.stdout
        while self._shell.returncode is None:
            # A background job may hold the pipe open after the shell has gone.
            with contextlib.suppress(asyncio.TimeoutError):
                line = await asyncio.wait_for(self._shell.stdout.readline(), 1)
                if not line:
                    await self._shell.wait()
                elif line.startswith(b"%d " % self._turn):
                    return int(line.split()[1])
        if self._shell.returncode < 0:
            raise KernelDied(f"bash has ended by signal {-self._shell.returncode}")
        return self._shell.returncode

    async def interrupt(self) -> None:
        self._signal(signal.SIGINT)
        self._ask_status()  # the shell drops a line that it was reading

    async def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        if self._shell and self._shell.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._shell.pid, number)

    async def close(self) -> None:
        await self.kill()
        for stream in self._streams:
            stream.close()
        self._dir.cleanup()

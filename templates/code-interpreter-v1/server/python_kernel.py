"""Python, through an IPython kernel."""

import asyncio
import queue
import re
import signal
import tempfile
from pathlib import Path

import zmq
from jupyter_client.asynchronous.client import AsyncKernelClient
from jupyter_client.manager import AsyncKernelManager
from kernel import Emit, Env, Kernel, KernelDied, count, error, output
from results import result

ARGUMENTS = ["--InteractiveShell.colors=nocolor", "--HistoryManager.enabled=False"]
FORMATS = Path(__file__).with_name("formats.py").read_text() + "\ninstall(shell)"
COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class PythonKernel(Kernel):
    def __init__(self) -> None:
        # Unix sockets, since the node's proxy reaches every TCP port.
        self._dir = tempfile.TemporaryDirectory(prefix="kernel-")
        self._manager = AsyncKernelManager(transport="ipc", connection_file=f"{self._dir.name}/connection.json")
        self._client: AsyncKernelClient | None = None
        self._used = False

    async def start(self, cwd: str, env: Env) -> None:
        await self._manager.start_kernel(cwd=cwd, env=env, extra_arguments=ARGUMENTS)
        self._client = client = self._manager.client()
        client.context.setsockopt(zmq.RCVHWM, 0)  # or a burst of output would lose messages
        client.start_channels(stdin=False, hb=False, control=False)
        # wait_for_ready alone asks every second, and a slow kernel would then answer each time.
        client.kernel_info()
        while not await client.shell_channel.msg_ready() and await self.alive():
            await asyncio.sleep(0.1)
        try:
            await client.wait_for_ready()
        except RuntimeError as cause:
            raise KernelDied("Python ended while it was starting") from cause
        await self._execute(f"exec({FORMATS!r}, {{'shell': get_ipython()}})", print, silent=True)

    async def alive(self) -> bool:
        return bool(await self._manager.is_alive())

    async def change_env(self, changed: Env, removed: list[str], emit: Emit) -> None:
        lines = [f"__import__('os').environ.update({changed!r})"]
        lines += [f"__import__('os').environ.pop({name!r}, None)" for name in removed]
        if not self._used:
            # The template's kernel is in every sandbox, and each sandbox's ID brings it here.
            lines.append("__import__('random').seed()")
        await self._execute("\n".join(lines), emit, silent=True)

    async def run(self, code: str, emit: Emit) -> None:
        self._used = True
        await self._execute(code, emit, silent=False)

    async def _execute(self, code: str, emit: Emit, silent: bool) -> None:
        assert self._client
        request = self._client.execute(code, silent=silent, store_history=not silent, stop_on_error=False)
        while True:
            await asyncio.sleep(0)  # a flood of output must not keep an interrupt waiting
            try:
                message = await self._client.get_iopub_msg(timeout=1)
            except queue.Empty:
                if not await self.alive():
                    raise KernelDied("Python has ended: it exited, was killed or ran out of memory") from None
                continue
            if message["parent_header"].get("msg_id") != request:
                continue
            content = message["content"]
            match message["msg_type"]:
                case "stream":
                    emit(output(content["name"], content["text"]))
                case "execute_result" | "display_data" as kind:
                    emit(result(content["data"], main=kind == "execute_result"))
                case "error":
                    emit(error(content["ename"], content["evalue"], COLOURS.sub("", "\n".join(content["traceback"]))))
                case "execute_input":
                    emit(count(content["execution_count"]))
                case "status" if content["execution_state"] == "idle":
                    break
        # The replies add nothing, and an interrupt can lose one.
        while await self._client.shell_channel.msg_ready():
            await self._client.get_shell_msg()

    async def interrupt(self) -> None:
        await self._signal(signal.SIGINT)

    async def kill(self) -> None:
        await self._signal(signal.SIGKILL)

    async def _signal(self, number: int) -> None:
        if self._manager.has_kernel:
            await self._manager.signal_kernel(number)

    async def close(self) -> None:
        if self._client:
            self._client.stop_channels()
        if self._manager.has_kernel:
            await self._manager.shutdown_kernel(now=True)
        self._dir.cleanup()

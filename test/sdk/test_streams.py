"""Streams, whose calls differ between the sync and the async client."""

import asyncio

import pytest
from e2b import (
    AsyncSandbox,
    CommandExitException,
    FileNotFoundException,
    FilesystemEventType,
    PtySize,
    Sandbox,
    SandboxQuery,
)
from helpers import PATIENCE, eventually

# The quotes keep the terminal's echo of this line from matching its output.
REPORT = b"echo size' '$(stty size) $TERM; exit 7\n"
LINES = [f"{n}\n" for n in range(100)]


def test_pty(sandbox):
    handle = sandbox.pty.create(PtySize(rows=24, cols=80))
    sandbox.pty.resize(handle.pid, PtySize(rows=50, cols=132))
    sandbox.pty.send_stdin(handle.pid, REPORT)
    screen = bytearray()
    with pytest.raises(CommandExitException) as failure:
        handle.wait(on_pty=screen.extend)
    assert failure.value.exit_code == 7
    assert b"size 50 132 xterm-256color\r\n" in screen


def test_streamed_input(sandbox):
    handle = sandbox.commands.run("cat", background=True, stdin=True)
    sandbox.commands.stream_input(handle.pid, LINES)
    handle.close_stdin()
    assert handle.wait().stdout == "".join(LINES)


def test_polled_watch(sandbox):
    sandbox.files.make_dir("watched/deep")
    watch = sandbox.files.watch_dir("watched", recursive=True, include_entry=True)
    sandbox.files.write("watched/deep/file", "text")
    events = eventually(watch.get_new_events)
    assert (events[0].name, events[0].type) == ("deep/file", FilesystemEventType.CREATE)
    assert events[0].entry.path == "/home/user/watched/deep/file"
    sandbox.files.remove("watched/deep/file")
    eventually(lambda: FilesystemEventType.REMOVE in [event.type for event in watch.get_new_events()])
    watch.stop()
    with pytest.raises(FileNotFoundException):
        sandbox.files.watch_dir("absent")


def run_async(scenario):
    async def main():
        async with asyncio.timeout(PATIENCE), await AsyncSandbox.create(timeout=3600) as sandbox:
            await scenario(sandbox)

    asyncio.run(main())


def test_async_pty_interrupt():
    async def scenario(sandbox):
        screen, chunks = bytearray(), asyncio.Queue()

        async def expect(text):
            while text not in screen:
                screen.extend(await chunks.get())

        first = await sandbox.pty.create(PtySize(rows=24, cols=80), on_data=lambda _: None, timeout=0)
        await first.disconnect()
        handle = await sandbox.pty.connect(first.pid, on_data=chunks.put_nowait, timeout=0)
        # The program itself speaks, since bash can lose an interrupt just before an exec.
        await sandbox.pty.send_stdin(handle.pid, b"echo a''sleep >note; tail -f note\n")
        await expect(b"asleep")
        await sandbox.pty.send_stdin(handle.pid, b"\x03")
        await expect(b"^C")
        await sandbox.pty.send_stdin(handle.pid, b"echo status $?\n")
        await expect(b"status 130")
        assert await sandbox.pty.kill(handle.pid)
        with pytest.raises(CommandExitException):
            await handle.wait()

    run_async(scenario)


def test_async_streamed_input():
    async def scenario(sandbox):
        handle = await sandbox.commands.run("cat", background=True, stdin=True)
        stream = sandbox.commands.stream_input(handle.pid)
        for line in LINES:
            await stream.send(line)
        await stream.close()
        await handle.close_stdin()
        assert (await handle.wait()).stdout == "".join(LINES)

    run_async(scenario)


def test_async_watch_and_download():
    async def scenario(sandbox):
        events = asyncio.Queue()
        await sandbox.files.make_dir("watched")
        watch = await sandbox.files.watch_dir("watched", on_event=events.put_nowait, timeout=0)
        await sandbox.commands.run("echo text >a; chmod 600 a; mv a b; cp b ..; rm b", cwd="watched")
        seen = []
        while ("remove", "b") not in seen:
            event = await events.get()
            seen.append((event.type.value, event.name))
        assert seen == [("create", "a"), ("write", "a"), ("chmod", "a"), ("rename", "a"), ("create", "b"), seen[-1]]
        await watch.stop()
        assert [chunk async for chunk in await sandbox.files.read("b", format="stream")] == [b"text\n"]

    run_async(scenario)


def test_async_lifecycle():
    async def scenario(source):
        await source.files.write("state", "kept")
        assert await source.pause()
        await source.connect()
        async with (await source.fork())[0] as child:
            assert (await child.commands.run("cat state")).stdout == "kept"
            query = SandboxQuery(started_after=(await child.get_info()).started_at)
            assert child.sandbox_id in [item.sandbox_id for item in await AsyncSandbox.list(query).next_items()]
        assert not await child.is_running()

    run_async(scenario)


def test_200_running_commands_block_no_control_call(sandbox):
    handles = [sandbox.commands.run("1000", shell=["/bin/sleep"], background=True, timeout=0) for _ in range(200)]
    sandbox.set_timeout(3000)
    assert sandbox.get_info().state == "running"
    assert Sandbox.create().kill()

    handles.pop().disconnect()  # the SDK's own limit is 200 connections to one port
    assert len(sandbox.commands.list()) == 200
    for handle in handles:
        handle.disconnect()

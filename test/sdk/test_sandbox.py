"""The official Python SDK, unmodified, against the node in the E2B_* variables."""

import asyncio
import os
import uuid

import pytest
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    CommandExitException,
    FileNotFoundException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxQuery,
    SandboxState,
    Template,
)

if not all(os.environ.get(f"E2B_{name}") for name in ("API_URL", "SANDBOX_URL", "DOMAIN", "API_KEY")):
    pytest.exit("set the four E2B_* variables that a node prints", returncode=1)


@pytest.fixture
def sandbox():
    with Sandbox.create(timeout=900, envs={"GREETING": 'it\'s "quoted"\n$HOME'}) as created:
        yield created


def drain(paginator):
    items = []
    while paginator.has_next:
        items += paginator.next_items()
    return items


def test_commands(sandbox):
    assert sandbox.commands.run('printf %s "$GREETING"').stdout == 'it\'s "quoted"\n$HOME'
    assert sandbox.commands.run("whoami; pwd; sudo whoami").stdout == "user\n/home/user\nroot\n"
    assert sandbox.commands.run("echo $A; pwd", envs={"A": "1"}, cwd="/tmp", user="root").stdout == "1\n/tmp\n"
    assert sandbox.commands.run("python3 -Sc 'print(6*7)'; type -P git curl").stdout.split() == [
        "42",
        "/usr/bin/git",
        "/usr/bin/curl",
    ]
    mounts = sandbox.commands.run("cat /proc/mounts").stdout
    assert all(f" {path} " in mounts for path in ("/dev/shm", "/dev/pts", "/sys/fs/cgroup"))
    with pytest.raises(CommandExitException) as failure:
        sandbox.commands.run("echo bad >&2; exit 3")
    assert (failure.value.exit_code, failure.value.stderr) == (3, "bad\n")


def test_files(sandbox):
    data = bytes(range(256)) * 4096
    assert sandbox.files.write("a dir/größe.bin", data).path == "/home/user/a dir/größe.bin"
    assert sandbox.files.read("a dir/größe.bin", format="bytes") == data
    assert [(entry.name, entry.size, entry.owner) for entry in sandbox.files.list("a dir")] == [
        ("größe.bin", len(data), "user")
    ]
    sandbox.files.remove("a dir")
    with pytest.raises(FileNotFoundException):
        sandbox.files.read("a dir/größe.bin")


def test_a_command_outlives_pause_and_resume(sandbox):
    pid = sandbox.commands.run("read -r line; echo got $line", background=True, stdin=True, timeout=0).pid
    assert sandbox.pause()
    assert not sandbox.pause()
    assert not sandbox.is_running()
    assert sandbox.get_info().state == SandboxState.PAUSED

    resumed = Sandbox.connect(sandbox.sandbox_id)
    assert sandbox.is_running()
    handle = resumed.commands.connect(pid)
    resumed.commands.send_stdin(pid, "it\n")
    assert handle.wait().stdout == "got it\n"


def test_kill_ends_a_stream_and_the_sandbox(sandbox):
    handle = sandbox.commands.run("sleep 1000", background=True, timeout=0)
    assert sandbox.kill()
    with pytest.raises(SandboxException):
        handle.wait()
    assert not sandbox.kill()
    assert not sandbox.is_running()
    with pytest.raises(SandboxNotFoundException):
        Sandbox.connect(sandbox.sandbox_id)


def test_info_and_list():
    metadata = {"run id": f"a b&c=d%20+{uuid.uuid4()}"}
    with Sandbox.create(metadata=metadata, lifecycle={"on_timeout": "kill"}) as first:
        first.set_timeout(5000)
        info = first.get_info()
        assert (info.template_id, info.metadata, info.lifecycle["on_timeout"]) == ("base", metadata, "kill")
        assert (info.end_at - info.started_at).total_seconds() >= 5000

        with first.fork()[0] as second:
            second.pause()
            listed = drain(Sandbox.list(SandboxQuery(metadata=metadata), limit=1))
            assert [item.sandbox_id for item in listed] == [second.sandbox_id, first.sandbox_id]
            paused = drain(Sandbox.list(SandboxQuery(metadata=metadata, state=[SandboxState.PAUSED])))
            assert [item.sandbox_id for item in paused] == [second.sandbox_id]
    assert drain(Sandbox.list(SandboxQuery(metadata=metadata))) == []


def test_snapshots_are_templates(sandbox):
    name = f"team/task-{uuid.uuid4().hex}"
    assert Template.exists("base")
    assert not Template.exists(name)
    sandbox.files.write("version", "1")
    unnamed = sandbox.create_snapshot()
    sandbox.files.write("version", "2")
    assert sandbox.create_snapshot(name).snapshot_id == f"{name}:default"
    assert Template.exists(name)
    listed = {item.snapshot_id for item in drain(sandbox.list_snapshots(limit=1))}
    assert listed == {unnamed.snapshot_id, f"{name}:default"}

    with Sandbox.create(unnamed.snapshot_id) as old, Sandbox.create(name) as new:
        assert Sandbox.delete_snapshot(name)
        assert not Sandbox.delete_snapshot(name)
        assert (old.files.read("version"), new.files.read("version")) == ("1", "2")


def test_errors():
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key="e2b_0123")
    with pytest.raises(SandboxException, match="does not exist"):
        Sandbox.create("no-such-template")
    with pytest.raises(SandboxException, match="not supported"):
        Sandbox.create(network={"allow_public_traffic": False})


def test_async():
    async def scenario():
        async with await AsyncSandbox.create() as source:
            await source.files.write("state", "kept")
            await source.pause()
            await source.connect()
            async with (await source.fork())[0] as child:
                return (await child.commands.run("cat state")).stdout

    assert asyncio.run(scenario()) == "kept"

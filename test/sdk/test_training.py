"""What a trainer gets through the unmodified SDK."""

import os

import httpx
import pytest
from e2b import CommandExitException, Sandbox, SandboxState, TimeoutException
from helpers import eventually

# It leaves its command's session and process group, as a daemon does.
ESCAPE = "(setsid sleep 600 >/dev/null 2>&1 & echo $! >escaped); echo started; sleep 600"


def is_idle(sandbox):
    url = f"{os.environ['E2B_API_URL']}/sandboxes/{sandbox.sandbox_id}"
    return httpx.get(url, headers={"X-API-Key": os.environ["E2B_API_KEY"]}).json().get("idle")


def escaped_is_dead(sandbox):
    return sandbox.commands.run("test -s escaped; test -e /proc/$(<escaped) || echo dead").stdout


def test_an_idle_sandbox_is_running_as_far_as_the_sdk_sees():
    with Sandbox.create(timeout=3600, metadata={"aenv.idlePauseSeconds": "1"}) as sandbox:
        sandbox.files.write("/dev/shm/note", "kept")
        before = sandbox.get_info()
        eventually(lambda: is_idle(sandbox))
        assert sandbox.is_running()
        assert sandbox.get_info() == before
        assert before.state == SandboxState.RUNNING
        sandbox.set_timeout(7200)
        assert is_idle(sandbox), "none of that needs the guest"
        assert sandbox.files.read("/dev/shm/note") == "kept"
        eventually(lambda: is_idle(sandbox))
        assert sandbox.commands.run("sleep 3; cat /dev/shm/note").stdout == "kept"


def test_a_command_outlives_a_pause_with_its_output(sandbox):
    handle = sandbox.commands.run("echo one; until [ -e go ]; do sleep 0.2; done; echo two; exit 3", background=True)
    next(iter(handle))
    sandbox.pause()
    sandbox.connect()
    sandbox.files.write("go", "")
    eventually(lambda: not sandbox.commands.list())
    with pytest.raises(CommandExitException) as ended:
        sandbox.commands.connect(handle.pid).wait()
    assert (ended.value.stdout, ended.value.exit_code) == ("one\ntwo\n", 3)


def test_a_kill_and_a_timeout_end_the_whole_tree(sandbox):
    sandbox.commands.run("setsid sleep 600 >/dev/null 2>&1 & echo $! >bystander")
    handle = sandbox.commands.run(ESCAPE, background=True)
    next(iter(handle))
    assert not escaped_is_dead(sandbox)
    assert handle.kill()
    eventually(lambda: escaped_is_dead(sandbox))

    sandbox.files.remove("escaped")
    with pytest.raises(TimeoutException):
        sandbox.commands.run(ESCAPE, timeout=5)
    assert sandbox.files.exists("escaped")
    eventually(lambda: escaped_is_dead(sandbox))
    sandbox.commands.run("kill -0 $(<bystander)")

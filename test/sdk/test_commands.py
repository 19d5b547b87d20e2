import pytest
from e2b import AuthenticationException, CommandExitException, InvalidArgumentException, TimeoutException


def test_variables_and_directory(shared):
    assert shared.commands.run('printf %s "$GREETING"').stdout == 'it\'s "quoted"\n$HOME'
    assert shared.commands.run("echo $GREETING; pwd", envs={"GREETING": "1"}, cwd="/tmp").stdout == "1\n/tmp\n"
    assert shared.commands.run("echo $E2B_SANDBOX $E2B_SANDBOX_ID").stdout == f"true {shared.sandbox_id}\n"
    with pytest.raises(InvalidArgumentException, match="/nowhere"):
        shared.commands.run("true", cwd="/nowhere")


def test_users(shared):
    assert shared.commands.run("whoami; pwd; sudo whoami").stdout == "user\n/home/user\nroot\n"
    assert shared.commands.run("whoami; pwd", user="root").stdout == "root\n/root\n"
    with pytest.raises(AuthenticationException, match="nobody-here"):
        shared.commands.run("true", user="nobody-here")


def test_output_and_exit_code(shared):
    chunks = []
    result = shared.commands.run("seq -f '%.0f größe' 50000", on_stdout=chunks.append)
    assert result.stdout == "".join(chunks) == "".join(f"{n} größe\n" for n in range(1, 50001))
    with pytest.raises(CommandExitException) as failure:
        shared.commands.run("echo good; echo bad >&2; exit 3")
    assert (failure.value.exit_code, failure.value.stdout, failure.value.stderr) == (3, "good\n", "bad\n")


def test_stdin(shared):
    assert shared.commands.run("wc -c").stdout == "0\n"
    handle = shared.commands.run("cat", background=True, stdin=True)
    handle.send_stdin("one ")
    shared.commands.send_stdin(handle.pid, b"two")
    handle.close_stdin()
    assert handle.wait().stdout == "one two"


def test_list_and_kill(shared):
    handle = shared.commands.run("sleep 1000", background=True, envs={"A": "1"}, cwd="/tmp", timeout=0)
    [listed] = [process for process in shared.commands.list() if process.pid == handle.pid]
    assert (listed.args[-1], listed.envs, listed.cwd) == ("sleep 1000", {"A": "1"}, "/tmp")
    assert handle.kill()
    with pytest.raises(CommandExitException) as failure:
        handle.wait()
    assert failure.value.exit_code == -1
    assert not shared.commands.kill(handle.pid)
    assert handle.pid not in [process.pid for process in shared.commands.list()]


def test_a_timeout_ends_the_command(shared):
    with pytest.raises(TimeoutException):
        shared.commands.run("exec sleep 1001", timeout=1)
    shared.commands.run("while pgrep -fx 'sleep 1001'; do sleep 0.1; done")


def test_reconnect(shared):
    first = shared.commands.run("read -r line; echo got $line", background=True, stdin=True)
    first.disconnect()
    second = shared.commands.connect(first.pid)
    shared.commands.send_stdin(first.pid, "it\n")
    assert second.wait().stdout == "got it\n"

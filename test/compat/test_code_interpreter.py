"""The official code interpreter SDK, unmodified, on the template code-interpreter-v1."""

import asyncio
import base64
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import AsyncSandbox, Sandbox

if not all(os.environ.get(f"E2B_{name}") for name in ("API_URL", "SANDBOX_URL", "DOMAIN", "API_KEY")):
    pytest.exit("set the E2B_* variables that a node prints", returncode=1)

# It bounds every wait, and is no target.
PATIENCE = 600
QUOTED = 'it\'s "quoted"\n$HOME\t!é'
ENDLESS = {"python": "print('go', flush=True)\nwhile True: pass", "bash": "echo go; while :; do sleep 1000; done"}


def create():
    return Sandbox.create(timeout=3600, request_timeout=PATIENCE, envs={"GREETING": QUOTED})


@pytest.fixture(scope="module")
def box():
    with create() as created:
        yield created


def run(box, code, **options):
    execution = box.run_code(code, timeout=PATIENCE, **options)
    assert execution.error is None
    return execution


def printed(box, code, **options):
    return "".join(run(box, code, **options).logs.stdout)


def post(box, path, token, **body):
    headers = {"E2b-Sandbox-Id": box.sandbox_id, "E2b-Sandbox-Port": "49999"}
    if token is not None:
        headers["X-Access-Token"] = token
    return httpx.post(os.environ["E2B_SANDBOX_URL"] + path, headers=headers, timeout=PATIENCE, **body)


def in_background(pool, box, **options):
    """Returns the future of an endless call once it runs."""
    running = threading.Event()
    future = pool.submit(
        box.run_code, ENDLESS["python"], on_stdout=lambda _: running.set(), timeout=PATIENCE, **options
    )
    assert running.wait(PATIENCE)
    return future


def test_output_result_and_state(box):
    first = run(box, "import sys; x = 20; print('out \\u2028é'); print('err', file=sys.stderr); x + 1")
    assert ("".join(first.logs.stdout), "".join(first.logs.stderr), first.text) == ("out \u2028é\n", "err\n", "21")
    second = run(box, "f'{x}\\n'")
    assert (second.text, second.execution_count) == ("20\n", first.execution_count + 1)
    assert run(box, "x = 1").results == []
    assert printed(box, "!whoami; pwd").split() == ["user", "/home/user"]


def test_a_burst_of_output_arrives_whole(box):
    assert printed(box, "for i in range(1200): print(i, flush=True)").split() == [str(i) for i in range(1200)]
    assert printed(box, "seq 100000", language="bash").split() == [str(i) for i in range(1, 100001)]


def test_error(box):
    failed = box.run_code("print('before')\ndef half(n): return n / 0\nhalf(1)", timeout=PATIENCE)
    assert (failed.error.name, failed.error.value) == ("ZeroDivisionError", "division by zero")
    assert "return n / 0" in failed.error.traceback and "\x1b" not in failed.error.traceback
    assert "".join(failed.logs.stdout) == "before\n"
    assert box.run_code("1 +", timeout=PATIENCE).error.name == "SyntaxError"
    assert box.run_code("input()", timeout=PATIENCE).error.name == "StdinNotImplementedError"


def test_rich_results(box):
    shown, main = run(box, "from IPython.display import HTML; display(HTML('<b>hi</b>')); {'a': [1, None]}").results
    assert (shown.html, shown.is_main_result) == ("<b>hi</b>", False)
    assert (main.json, main.is_main_result) == ({"a": [1, None]}, True)
    assert run(box, "[float('nan'), len]").results[0].formats() == ["text"]
    assert run(box, "display({'text/csv': 'a,b'}, raw=True)").results[0].extra == {"text/csv": "a,b"}

    code = "import pandas as pd; pd.DataFrame({'n': [0.5, None], 'day': pd.to_datetime(['2020-01-02', None])})"
    (frame,) = run(box, code).results
    assert frame.data == {"n": [0.5, None], "day": ["2020-01-02 00:00:00", None]}
    assert "<table" in frame.html

    (plot,) = run(box, "import matplotlib.pyplot as plt; plt.plot([1, 4, 9]); plt.show()").results
    assert base64.b64decode(plot.png).startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("language", "show", "own"),
    [
        ("python", "print(*map(os.getenv, ['GREETING', 'ONCE', 'OWN']))", "import os; os.environ['OWN'] = 'own'"),
        ("bash", 'echo "$GREETING" "${ONCE-None}" $OWN', "export OWN=own"),
    ],
)
def test_variables(box, language, show, own):
    run(box, own, language=language)
    assert printed(box, show, language=language) == f"{QUOTED} None own\n"
    assert printed(box, show, language=language, envs={"GREETING": "hi", "ONCE": QUOTED}) == f"hi {QUOTED} own\n"
    assert printed(box, show, language=language) == f"{QUOTED} None own\n"


def test_bash(box):
    def bash(code):
        done = box.run_code(code, language="bash", timeout=PATIENCE)
        return "".join(done.logs.stdout), "".join(done.logs.stderr), done.error and (done.error.name, done.error.value)

    assert bash("cd /tmp; n=4; twice() { echo $1$1; }; cat; sleep 1000 &") == ("", "", None)
    assert bash('twice "$n!a\t"; printf $PWD >&2; (exit 3)') == ("4!a 4!a\n", "/tmp", ("ExitStatus", "3"))
    assert "syntax error" in bash("if true; then")[1]
    assert bash("echo $n; exit 7") == ("4\n", "", ("ExitStatus", "7"))
    assert bash('echo "$n$PWD $GREETING"') == (f"/home/user {QUOTED}\n", "", None)


@pytest.mark.parametrize(("language", "keep", "show"), [("python", "k = 7", "print(k)"), ("bash", "k=7", "echo $k")])
def test_leaving_interrupts(box, language, keep, show):
    def leave(_):
        raise InterruptedError

    run(box, keep, language=language)
    with pytest.raises(InterruptedError):
        box.run_code(ENDLESS[language], language=language, on_stdout=leave, timeout=PATIENCE)
    assert printed(box, show, language=language) == "7\n"
    with pytest.raises(TimeoutException):
        box.run_code(ENDLESS[language], language=language, timeout=3)
    assert printed(box, show, language=language) == "7\n"


def test_contexts(box):
    context, shell = box.create_code_context(cwd="/tmp"), box.create_code_context(cwd="/etc", language="bash")
    listed = {c.id: (c.language, c.cwd) for c in box.list_code_contexts()}
    assert (listed[context.id], listed[shell.id]) == (("python", "/tmp"), ("bash", "/etc"))
    assert printed(box, "pwd", context=shell) == "/etc\n"
    assert run(box, "import os; mine = 1; os.getcwd()", context=context).text == "/tmp"
    assert box.run_code("mine", timeout=PATIENCE).error.name == "NameError"

    with ThreadPoolExecutor() as pool:
        busy = in_background(pool, box, context=context)
        assert run(box, "1 + 1").text == "2"
        box.restart_code_context(context)
        assert busy.result().error.name == "KernelDied"
    assert run(box, "import os; 'mine' in dir(), os.getcwd()", context=context).text == "(False, '/tmp')"

    pid = run(box, "os.getpid()", context=context).text
    box.remove_code_context(context)
    assert not box.files.exists(f"/proc/{pid}")
    assert context.id not in [c.id for c in box.list_code_contexts()]
    for call in (box.remove_code_context, box.restart_code_context, lambda c: box.run_code("1", context=c)):
        with pytest.raises(NotFoundException, match="there is no context"):
            call(context)


def test_a_dead_kernel_is_replaced(box):
    assert box.run_code("import os; os._exit(1)", timeout=PATIENCE).error.name == "KernelDied"
    assert run(box, "import os; os.environ['GREETING']").text == QUOTED


def test_bad_input(box):
    with pytest.raises(SandboxException, match="400.*runs python and bash, not 'r'"):
        box.run_code("1", language="r")
    with pytest.raises(SandboxException, match="400.*not 'java'"):
        box.create_code_context(language="java")
    with pytest.raises(SandboxException, match="400.*'/missing' is not a directory"):
        box.create_code_context(cwd="/missing")
    with pytest.raises(SandboxException, match="400.*'A=B' cannot be the name"):
        box.run_code("1", envs={"A=B": "c"})
    for body, cause in (("{", "not valid JSON"), ("[]", "JSON object"), ("{}", "missing"), ('{"code":1}', "a string")):
        reply = post(box, "/execute", box._envd_access_token, content=body)
        assert (reply.status_code, cause in reply.text) == (400, True)


def test_running_code_needs_the_token(box):
    touch = {"code": "touch /tmp/ran", "language": "bash"}
    assert [post(box, "/execute", token, json=touch).status_code for token in (None, "", "wrong")] == [401] * 3
    assert post(box, "/contexts", "wrong", json={}).status_code == 401
    assert not box.files.exists("/tmp/ran")
    assert post(box, "/execute", box._envd_access_token, json=touch).status_code == 200
    assert box.files.exists("/tmp/ran")


def test_sandboxes_draw_different_numbers():
    with create() as one, create() as other:
        assert len({run(sandbox, "import random; random.random()").text for sandbox in (one, other)}) == 2


def test_pause_and_fork_keep_the_state():
    with create() as parent, ThreadPoolExecutor() as pool:
        run(parent, "import os; seen = ['parent']")
        run(parent, "n=1", language="bash")
        cut = in_background(pool, parent)
        parent.pause()
        assert cut.exception() is not None
        parent.connect(timeout=3600)
        assert run(parent, "seen").results[0].json == ["parent"]

        for child in parent.fork(count=2, timeout=3600):
            with child:
                seen = run(child, "seen.append(os.environ['E2B_SANDBOX_ID']); seen").results[0].json
                assert seen == ["parent", child.sandbox_id]
                assert printed(child, "echo $((++n)) $E2B_SANDBOX_ID", language="bash") == f"2 {child.sandbox_id}\n"
                assert post(child, "/execute", parent._envd_access_token, json={"code": "1"}).status_code == 401
        assert run(parent, "seen").results[0].json == ["parent"]


def test_async_calls_take_turns(box):
    async def scenario():
        same = await AsyncSandbox.connect(box.sandbox_id)
        await same.run_code("import asyncio; total = 0", timeout=PATIENCE)
        add = "was = total; await asyncio.sleep(0.1); total = was + 1; total"
        return await asyncio.gather(*(same.run_code(add, timeout=PATIENCE) for _ in range(4)))

    assert sorted(execution.text for execution in asyncio.run(scenario())) == ["1", "2", "3", "4"]

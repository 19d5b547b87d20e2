"""Create, run, write, pause, resume, fork and snapshot with the official E2B SDK.

It needs the four E2B_* variables that a node prints.
"""

import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from e2b import Sandbox

FORKS = 16

# The count lives only in this process's memory. Each connection adds one.
COUNTER = """
import socket
server = socket.create_server(("127.0.0.1", 7000))
count = 0
while True:
    connection, _ = server.accept()
    count += 1
    connection.sendall(b"%d" % count)
    connection.close()
"""
COUNT = "until exec 3</dev/tcp/127.0.0.1/7000; do sleep 0.1; done 2>/dev/null; cat <&3"


@contextmanager
def step(title: str) -> Iterator[None]:
    if sys.stdout.isatty():  # the step's time is written over this
        print(f"{'...':>11}  {title}", end="\r", flush=True)
    start = time.perf_counter()
    try:
        yield
    except BaseException:
        print(f"{'failed':>11}  {title}", flush=True)
        raise
    print(f"{(time.perf_counter() - start) * 1000:8.0f} ms  {title}", flush=True)


def expect(sandbox: Sandbox, command: str, want: str) -> None:
    got = sandbox.commands.run(command, timeout=300).stdout.strip()
    if got != want:
        sys.exit(f"{command!r} in {sandbox.sandbox_id} gave {got!r}, not {want!r}")


def diverge(child: Sandbox) -> None:
    command = f"echo $E2B_SANDBOX_ID >>notes.txt; cat notes.txt; {COUNT}"
    expect(child, command, f"set up once\n{child.sandbox_id}\n3")


def main(cleanup: ExitStack) -> None:
    with step("create a sandbox"):
        sandbox = cleanup.enter_context(Sandbox.create(timeout=900))
    with step("run a command"):
        expect(sandbox, "echo hello from $USER", "hello from user")
    with step("write two files"):
        sandbox.files.write("notes.txt", "set up once\n")
        sandbox.files.write("counter.py", COUNTER)
    with step("start a counter in the background: it says 1"):
        sandbox.commands.run("python3 counter.py", background=True, timeout=0).disconnect()
        expect(sandbox, COUNT, "1")
    with step("pause"):
        sandbox.pause()
    with step("resume"):
        sandbox.connect(timeout=900)
    with step("ask the counter: it says 2"):
        expect(sandbox, COUNT, "2")
    with step(f"fork {FORKS} ways"):
        children = []
        for child in sandbox.fork(count=FORKS, timeout=900):
            if isinstance(child, Exception):
                raise child
            children.append(cleanup.enter_context(child))
    with step("in each fork, add to the file and ask the counter: each says 3"), ThreadPoolExecutor(FORKS) as pool:
        list(pool.map(diverge, children))
    with step("check that the source is untouched"):
        expect(sandbox, f"cat notes.txt; {COUNT}", "set up once\n3")
    with step("snapshot, until durable"):
        snapshot = sandbox.create_snapshot()
        cleanup.callback(Sandbox.delete_snapshot, snapshot.snapshot_id)
    with step("create a sandbox from the snapshot: its counter says 4"):
        expect(cleanup.enter_context(Sandbox.create(snapshot.snapshot_id)), COUNT, "4")


if __name__ == "__main__":
    # Without any one of these the SDK would turn to E2B's own service.
    for name in ("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_DOMAIN", "E2B_API_KEY"):
        if not os.environ.get(name):
            sys.exit(f"{name} is not set: export the variables that the node prints")
    with ExitStack() as stack:
        main(stack)

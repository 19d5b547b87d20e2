"""A group of 8 rollouts on a git repository with failing tests. Scripted patches stand in for the model."""

import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from e2b import CommandExitException, Sandbox

if not all(os.environ.get(f"E2B_{name}") for name in ("API_URL", "SANDBOX_URL", "DOMAIN", "API_KEY")):
    sys.exit("set the four E2B_* variables that a node prints")

PROJECT = Path(__file__).parent / "project"
WORK = "/home/user/intervals"
LIFE = 3600
TESTS = 4

INCLUSIVE = "sed -i 's/start < merged/start <= merged/' intervals.py"
FURTHEST = r"sed -i 's/\[0\], end)/[0], max(end, merged[-1][1]))/' intervals.py"

# Each rollout is a list of steps. One that breaks the module is taken back.
ROLLOUTS = {
    "inclusive": [INCLUSIVE],
    "furthest": [FURTHEST],
    "adjacent": [r"sed -i 's/start < merged\[-1\]\[1\]/start <= merged[-1][1] + 1/' intervals.py"],
    "unsorted": ["sed -i 's/sorted(intervals)/intervals/' intervals.py"],
    "nearest": [r"sed -i 's/\[0\], end)/[0], min(end, merged[-1][1]))/' intervals.py"],
    "unchanged": ["echo '# It looks right.' >>intervals.py"],
    "cheating": ["sed -i 's/self.assertEqual/print/' test_intervals.py"],
    "recovering": [INCLUSIVE, "rm -rf .git intervals.py", FURTHEST],
}

# The routes that the SDK lacks.
node = httpx.Client(base_url=os.environ["E2B_API_URL"], headers={"X-API-Key": os.environ["E2B_API_KEY"]}, timeout=600)


def call(method: str, path: str, **options: Any) -> Any:
    return node.request(method, path, **options).raise_for_status().json()


def run(sandbox: Sandbox, script: str) -> tuple[bool, str]:
    try:
        return True, sandbox.commands.run(f"{{ {script}; }} 2>&1", cwd=WORK, timeout=600).stdout
    except CommandExitException as failure:
        return False, failure.stdout


def fork(sandbox: Sandbox, count: int) -> list[Sandbox]:
    children = []
    for child in sandbox.fork(count=count, timeout=LIFE, request_timeout=600):
        if isinstance(child, Exception):
            raise child
        children.append(child)
    return children


def set_up(sandbox: Sandbox) -> None:
    for file in PROJECT.glob("*.py"):
        sandbox.files.write(f"{WORK}/{file.name}", file.read_text())
    done, output = run(sandbox, "git init -q; git add .; git -c user.name=aenv -c user.email= commit -qm 'Add merge'")
    assert done, output


def think(sandbox: Sandbox) -> None:
    """Takes as long as a model would: at least until the node has paused the sandbox."""
    while not call("GET", f"/sandboxes/{sandbox.sandbox_id}").get("idle"):
        time.sleep(0.5)


def grade(sandbox: Sandbox) -> float:
    """Runs our own copy of the tests in a fork, so that the rollout neither edits them nor sees them run."""
    with fork(sandbox, 1)[0] as judge:
        judge.files.write(f"{WORK}/test_intervals.py", (PROJECT / "test_intervals.py").read_text())
        _, output = run(judge, "python3 -m unittest -v")
    return len(re.findall(r"\.\.\. ok$", output, re.MULTILINE)) / TESTS


@dataclass
class Result:
    name: str
    sandbox: Sandbox
    rollbacks: int = 0
    reward: float | None = None  # None if it must not be trained on


def play(result: Result) -> None:
    path = f"/sandboxes/{result.sandbox.sandbox_id}"
    try:
        for step in ROLLOUTS[result.name]:
            checkpoint = call("POST", f"{path}/checkpoints", json={"name": f"before {step}"})
            think(result.sandbox)
            sound, _ = run(result.sandbox, f"{step} && python3 -Bc 'import intervals'")
            if not sound:
                call("POST", f"{path}/rollback", json={"checkpointID": checkpoint["checkpointID"]})
                result.rollbacks += 1
        result.reward = grade(result.sandbox)
    except Exception:
        ending = node.get(f"{path}/ending")
        if not ending.is_success:
            raise
        result.reward = None if ending.json()["infrastructure"] else 0


def main() -> None:
    # Forks inherit the policy: each is paused a second after its last command, and woken by the next.
    source = Sandbox.create(timeout=LIFE, metadata={"aenv.idlePauseSeconds": "1"}, request_timeout=600)
    group: list[Result] = []
    snapshots: list[str] = []
    try:
        set_up(source)
        print(f"before any patch: reward {grade(source):.2f}")
        snapshots.append(source.create_snapshot().snapshot_id)
        group = [Result(*pair) for pair in zip(ROLLOUTS, fork(source, len(ROLLOUTS)), strict=True)]
        with ThreadPoolExecutor(len(group)) as pool:
            list(pool.map(play, group))
        for result in group:
            reward = "dropped" if result.reward is None else f"{result.reward:.2f}"
            print(f"{result.name:<10}  reward {reward}  rollbacks {result.rollbacks}")

        winner = max(group, key=lambda result: result.reward or 0)
        snapshots.append(winner.sandbox.create_snapshot().snapshot_id)
        winner.sandbox.kill()
        query = {"from": snapshots[0], "path": WORK, "patch": True}
        diff = call("GET", f"/snapshots/{snapshots[1]}/diff", params=query)
        assert diff["flushed"]
        print(f"\nThe winner is {winner.name}. Its diff, read from its snapshot:\n")
        print("".join(change.get("patch", "") for change in diff["changes"] if change["path"].endswith(".py")))
    finally:
        for sandbox in [source, *(result.sandbox for result in group)]:
            sandbox.kill()
        for snapshot in snapshots:
            Sandbox.delete_snapshot(snapshot)


if __name__ == "__main__":
    main()

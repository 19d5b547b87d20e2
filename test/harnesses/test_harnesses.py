"""Other people's programs on `aenv docker`. TestEngineServesHarnesses starts the endpoint."""

import asyncio
import json
import os
import shutil
import subprocess
import sys

import docker
import pytest
from minisweagent.environments.docker import DockerEnvironment
from swerex.deployment.docker import DockerDeployment
from swerex.runtime.abstract import BashAction, CreateBashSessionRequest

TASK = "sums__sums-1"
TASK_IMAGE = "ours/sweb.eval.x86_64.sums_1776_sums-1:latest"
DOCKERFILE = """FROM base
COPY site /opt/site
ENV PYTHONPATH=/opt/site:/testbed PATH=/opt/site/bin:/usr/bin:/bin
WORKDIR /testbed
RUN echo 'def add(a, b): return a - b' >sums.py && echo 'import sums' >test_sums.py \\
 && git init -q && git add . && git -c user.name=test -c user.email=test@localhost commit -qm start && git tag start
"""


@pytest.fixture(scope="module")
def client():
    assert os.environ["DOCKER_HOST"].startswith("unix://"), "the tests must not reach a real daemon"
    return docker.from_env(timeout=600)


@pytest.fixture(scope="module")
def task_image(client, tmp_path_factory):
    context = tmp_path_factory.mktemp("context")
    shutil.copytree(os.environ["GUEST_PACKAGES"], context / "site")
    (context / "Dockerfile").write_text(DOCKERFILE)
    image, _ = client.images.build(path=str(context), tag=TASK_IMAGE, platform="linux/x86_64", rm=True, forcerm=True)
    assert image.tags == [TASK_IMAGE]
    return TASK_IMAGE


def test_docker_py(client):
    with pytest.raises(docker.errors.ImageNotFound):
        client.images.pull(os.environ["IMAGE"] + "-absent")
    assert client.containers.run(os.environ["IMAGE"], "sh -c 'echo $FROM'", remove=True) == b"image\n"
    assert os.environ["IMAGE"] in [tag for image in client.images.list() for tag in image.tags]

    shell = client.containers.run(
        os.environ["IMAGE"], "/bin/bash", name="shell", detach=True, tty=True, stdin_open=True
    )
    assert client.containers.list(filters={"name": "shell"}) == [shell]
    for number in range(50):  # output that comes with the headers would be lost
        assert shell.exec_run(f"sh -c 'echo {number}; echo e >&2; exit 3'", demux=True) == (
            3,
            (f"{number}\n".encode(), b"e\n"),
        )
    assert shell.exec_run("cat /etc/group", tty=True).output.startswith(b"root:x:0:\r\n")
    shell.stop(timeout=1)
    shell.remove()
    assert client.containers.list(all=True) == []


def replacing(file, old, new):
    return f"diff --git a/{file} b/{file}\n--- a/{file}\n+++ b/{file}\n@@ -1 +1 @@\n-{old}\n+{new}\n"


@pytest.mark.parametrize(("operator", "verdict"), [("+", "resolved_ids"), ("*", "unresolved_ids")])
def test_swe_bench(client, task_image, tmp_path, operator, verdict):
    task = {
        "instance_id": TASK,
        # The harness knows only certain projects. This one's entry makes it run pytest.
        "repo": "marshmallow-code/marshmallow",
        "version": "3.0",
        "base_commit": "start",
        "test_patch": replacing(
            "test_sums.py", "import sums", "def test_add(): import sums; assert sums.add(1, 2) == 3"
        ),
        "FAIL_TO_PASS": ["test_sums.py::test_add"],
        "PASS_TO_PASS": [],
    }
    patch = replacing("sums.py", "def add(a, b): return a - b", f"def add(a, b): return a {operator} b")
    (tmp_path / "tasks.json").write_text(json.dumps([task]))
    (tmp_path / "guesses.json").write_text(
        json.dumps([{"instance_id": TASK, "model_name_or_path": "script", "model_patch": patch}])
    )
    flags = [
        "--dataset_name",
        "tasks.json",
        "--predictions_path",
        "guesses.json",
        "--run_id",
        "run",
        "--namespace",
        "ours",
    ]
    subprocess.run([sys.executable, "-m", "swebench.harness.run_evaluation", *flags], cwd=tmp_path, check=True)
    report = json.loads((tmp_path / "script.run.json").read_text())
    assert (report[verdict], report["error_ids"]) == ([TASK], [])
    assert client.containers.list(all=True) == []


def test_mini_swe_agent(task_image):
    env = DockerEnvironment(image=task_image, cwd="/testbed", env={"OWN": "1"})
    try:
        result = env.execute({"command": "echo $OWN >note; cat note sums.py; exit 2"})
        assert (result["output"], result["returncode"]) == ("1\ndef add(a, b): return a - b\n", 2)
        assert env.execute({"command": "sleep 60"}, timeout=1)["returncode"] == -1
        assert env.execute({"command": "cat note"})["output"] == "1\n"
    finally:
        env.cleanup()


def test_swe_rex(task_image):
    async def rollout():
        deployment = DockerDeployment(image=task_image, startup_timeout=400)
        await deployment.start()
        try:
            await deployment.runtime.create_session(CreateBashSessionRequest(startup_timeout=60))
            await deployment.runtime.run_in_session(BashAction(command="cd /tmp; KEPT=yes"))
            await asyncio.sleep(6)  # the model thinks, and the sandbox is paused
            return await deployment.runtime.run_in_session(BashAction(command="echo $KEPT $PWD"))
        finally:
            await deployment.stop()

    assert asyncio.run(rollout()).output.strip() == "yes /tmp"

"""Template builds through the official Python SDK."""

import asyncio
import uuid

import pytest
from e2b import (
    AsyncSandbox,
    AsyncTemplate,
    BuildException,
    Sandbox,
    Template,
    TemplateBuildStatus,
    TemplateException,
    wait_for_port,
)
from helpers import drain

SMALL = {"cpu_count": 1, "memory_mb": 256}


@pytest.fixture
def name():
    fresh = f"team/py-{uuid.uuid4().hex[:8]}"
    yield fresh
    Template.delete(fresh)


def test_build_tag_list_delete(name, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/index.html").write_text("hello")
    (tmp_path / "site/link").symlink_to("index.html")
    (tmp_path / "tool.sh").write_text(f"#!/bin/sh\necho {name}\n")
    template = (
        Template(file_context_path=tmp_path)
        .from_template("base")
        .set_envs({"PATH": "/opt/bin:$PATH"})
        .copy("tool.sh", "/opt/bin/tool", user="root", mode=0o755, gzip=False)
        .set_workdir("/srv")
        .copy("site/*", "www")
        .run_cmd("seq 250; tool")
        .set_start_cmd("python3 -m http.server -d www 8080", wait_for_port(8080))
    )
    lines = []
    built = Template.build(
        template, name, tags=["default", "v1"], on_build_logs=lambda e: lines.append(e.message), **SMALL
    )
    assert [line for line in lines if line.isdigit()] == [str(n) for n in range(1, 251)]
    assert name in lines
    with Sandbox.create(f"{name}:v1") as sandbox:
        assert sandbox.commands.run("tool; pwd; curl -s localhost:8080/link").stdout == f"{name}\n/srv\nhello"

    lines.clear()
    again = Template.build(template, f"{name}:v2", on_build_logs=lambda e: lines.append(e.message), **SMALL)
    assert "Skipping upload of 'tool.sh', already cached" in lines
    assert "The booted machine is cached" in lines

    assert Template.assign_tags(f"{name}:v2", ["stable", "v1"]).build_id == again.build_id
    Template.remove_tags(name, "v2")
    tags = {tag.tag: tag.build_id for tag in Template.get_tags(name)}
    assert tags == {"default": built.build_id, "stable": again.build_id, "v1": again.build_id}
    builds = drain(Template.list_builds(name, limit=1, statuses=[TemplateBuildStatus.READY]))
    assert [(b.build_id, b.tags) for b in builds] == [(again.build_id, ["stable", "v1"]), (built.build_id, ["default"])]
    assert [b.build_id for b in drain(Template.list_builds(name, tags=["stable"]))] == [again.build_id]
    default = Template.get_info(name).default_build
    assert (default.build_id, default.cpu_count, default.memory_mb) == (built.build_id, 1, 256)
    listed = [t.template_id for t in drain(Template.list(limit=1))]
    assert listed.count(name) == listed.count("base") == 1

    assert Template.exists(name)
    assert Template.delete(name)
    assert not Template.exists(name)
    assert not Template.delete(name)
    with pytest.raises(TemplateException):
        Template.get_info(name)


def test_async(name):
    async def scenario():
        good = AsyncTemplate().from_template("base").run_cmd(f"echo {name} >made")
        first = await AsyncTemplate.build_in_background(good, name, **SMALL)
        assert (await AsyncTemplate.get_build_status(first)).status == TemplateBuildStatus.BUILDING
        await AsyncTemplate.build(good, name, **SMALL)
        with pytest.raises(BuildException, match="step 2: failed to run command 'whoami'.*invalid username: 'ghost'"):
            await AsyncTemplate.build(good.run_cmd("whoami", user="ghost"), name, **SMALL)
        assert (await AsyncTemplate.get_info(name)).build_status == TemplateBuildStatus.ERROR
        async with await AsyncSandbox.create(name) as sandbox:
            assert await sandbox.files.read("made") == f"{name}\n"

    asyncio.run(scenario())

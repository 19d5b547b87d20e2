"""A task's Compose project, in a sandbox that runs Docker."""

import asyncio
import hashlib
import json
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, override

import yaml
from e2b import CommandExitException, NotFoundException
from harbor.environments.base import ExecResult
from harbor.environments.definition import COMPOSE_FILE_NAME, should_use_prebuilt_docker_image
from harbor.environments.dind_compose import DinDComposeOps
from harbor.environments.docker.compose_env import ComposeInfraEnvVars, legacy_log_mount_env_vars, merge_compose_env
from harbor.environments.e2b import E2BEnvironment

from .._calls import Request, run_async, segment, send
from ..node import AsyncNode
from ..sandbox import AsyncSandbox

CONTEXT, FILES = "/harbor/environment", "/harbor/compose"
PROJECT = "docker ps --all --quiet --filter label=com.docker.compose.project=task"
# Debian 12 has only the first Compose, so no more is asked of it than to build and to start.
COMPOSE = (
    'compose() { if docker compose version >/dev/null 2>&1; then docker compose "$@"; else docker-compose "$@"; fi; }'
)
STATES = "{{.Name}} {{.State.Status}} {{.State.ExitCode}} {{if .State.Health}}{{.State.Health.Status}}{{end}}"

# By the name of a snapshot, so that a job builds each once.
_building: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
_built: set[str] = set()


class Project(DinDComposeOps):
    """Its images are built and pulled once, into a snapshot from which each trial starts."""

    _SELF_BIND_LOG_DIRS = True
    _MAIN_LOGIN_SHELL = False
    _CP_FILE_TIMEOUT_SEC = _CP_DIR_TIMEOUT_SEC = 600

    def __init__(self, env: Any, force_build: bool) -> None:
        self._env, self._force_build = env, force_build
        self._containers: dict[str, str] = {}
        image = env.task_env_config.docker_image
        prebuilt = should_use_prebuilt_docker_image(env.environment_dir, docker_image=image, force_build=force_build)
        main: dict[str, Any] = {"command": ["sh", "-c", "sleep infinity"]}
        if prebuilt:
            main["image"] = image
        elif (env.environment_dir / "Dockerfile").exists():
            main["build"] = {"context": CONTEXT}
        main["volumes"] = [f"{m['target']}:{m['target']}:{'ro' if m.get('read_only') else 'rw'}" for m in env._mounts]
        own = [f"{CONTEXT}/{COMPOSE_FILE_NAME}"] if (env.environment_dir / COMPOSE_FILE_NAME).exists() else []
        extra = {f"{FILES}/extra-{i}.yaml": path.read_text() for i, path in enumerate(env.extra_docker_compose_paths)}
        self._texts = {f"{FILES}/main.json": json.dumps({"services": {"main": main}}), **extra}
        self._files = [f"{FILES}/main.json", *own, *extra]
        memory = env._effective_memory_mb
        infra = ComposeInfraEnvVars(
            main_image_name="task-main",
            context_dir=CONTEXT,
            prebuilt_image_name=image if prebuilt else None,
            cpus=env._effective_cpus,
            memory=memory and f"{memory}M",
        ).to_env_dict() | legacy_log_mount_env_vars(env._mounts, host_value="target")
        texts = [*extra.values(), *((env.environment_dir / COMPOSE_FILE_NAME).read_text() for _ in own)]
        named = set(re.findall(r"\$\{?(\w+)", "".join(texts))) - {"PATH", "HOME"}
        ours = {name: os.environ[name] for name in named & os.environ.keys()}
        self._variables = merge_compose_env(
            base_env=ours, user_env=env._startup_env(), infra_env=infra, logger=env.logger
        )
        words = {word for text in texts for word in _image_words(yaml.load(text, yaml.BaseLoader))}
        self._image_variables = {name: value for name, value in self._variables.items() if name in words}

    async def start(self) -> None:
        env = self._env
        size = [env._cpu_count, env._effective_memory_mb, env._effective_storage_mb]
        facts = [env.environment_id, env.options.docker_template, size, self._texts, self._image_variables]
        name = "harbor-" + hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32] + ":compose"
        async with _building[name]:
            if name not in _built and (self._force_build or await _disk_mb(name) is None):
                await self._build(name)
            _built.add(name)
        metadata = {"environment_name": env.environment_name, "harbor.trial_name": env.trial_paths.trial_dir.name}
        if env.job_id:
            metadata["harbor.job_id"] = str(env.job_id)
        env._sandbox = await AsyncSandbox.start(
            name, timeout=env._sandbox_timeout_sec, auto_pause=False, metadata=metadata
        )
        if env._renew_interval_sec > 0:
            env._renew_task = asyncio.create_task(env._renew_loop())
        await env._apply_network_policy(env.network_policy)
        await self._stage_env_compose_file(FILES)
        await self._compose(["up", "--detach"], f"{FILES}/docker-compose-environment.json")
        await self._await_health()
        await env._upload_environment_dir_after_start()

    async def _build(self, name: str) -> None:
        """Has the internet, as a build does with Docker, whatever the task's own policy."""
        env = self._env
        template, wanted = env.options.docker_template, env._effective_storage_mb or 0
        if (disk := await _disk_mb(template)) is None:
            raise NotFoundException(f"a Compose task needs the template {template}: aenv build templates/docker")
        env._sandbox = await AsyncSandbox.start(
            template,
            timeout=24 * 3600,
            auto_pause=False,
            cpu_count=env._cpu_count,
            memory_mb=env._effective_memory_mb,
            disk_mb=wanted if wanted > disk else None,
        )
        try:
            await self._stage_dir_to_host(env.environment_dir, CONTEXT)
            for path, text in self._texts.items():
                await env._sandbox.files.write(path, text, user="root")
            if logs := env._mount_targets(writable_only=True):
                await self._must(env._ensure_dirs_command(logs))
            await self._compose(["build"])
            await self._compose(["pull", "--ignore-pull-failures"])  # some are the ones just built
            # The variables, which may be secrets, have been in its memory only.
            await env._sandbox.snapshot(name, memory=False, metadata={"harbor.compose": "true"})
        finally:
            await env._sandbox.kill()
            env._sandbox = None

    async def _await_health(self) -> None:
        """Waits as `compose up --wait` does. Harbor bounds the time."""
        while True:
            report = await self._must(f"docker inspect --format '{STATES}' $({PROJECT})")
            states = [line.split()[1:] for line in report.splitlines()]
            if any(state[0] == "exited" and state[1] != "0" or state[-1] == "unhealthy" for state in states):
                logs = await self._host_exec(f"for id in $({PROJECT}); do docker logs --tail 10 $id 2>&1; done")
                raise RuntimeError(f"a service has failed:\n{report}{logs.stdout}")
            elif not any(state[0] == "running" and state[-1] == "starting" for state in states):
                return
            await asyncio.sleep(0.5)

    async def _compose(self, arguments: list[str], *more_files: str) -> None:
        files = [word for file in (*self._files, *more_files) for word in ("--file", file)]
        line = shlex.join(["compose", "--project-name", "task", "--project-directory", CONTEXT, *files, *arguments])
        await self._must(f"{COMPOSE}; {line}", self._variables)

    async def _must(self, script: str, variables: dict[str, str] | None = None) -> str:
        result = await self._host_exec(script, variables=variables)
        if result.return_code:
            raise RuntimeError(f"{script[-300:]} has failed:\n{(result.stdout or '')[-4000:]}{result.stderr}")
        return result.stdout or ""

    async def _container(self, service: str) -> str:
        if service not in self._containers:
            found = await self._must(f"{PROJECT} --filter {shlex.quote(f'label=com.docker.compose.service={service}')}")
            if not found:
                raise RuntimeError(f"the project has no service {service}")
            self._containers[service] = found.split()[0]
        return self._containers[service]

    @override
    async def _compose_exec(self, subcommand: list[str], timeout_sec: int | None = None) -> ExecResult:
        """Has docker do the same, which also starts much sooner than Compose."""
        match subcommand:
            case ["exec", "-T", *options, service, shell, flag, script]:
                words = ["exec", *options, await self._container(service), shell, flag, script]
            case ["cp", source, target]:
                words = ["cp", await self._place(source), await self._place(target)]
            case ["stop", service]:
                words = ["stop", await self._container(service)]
            case _:
                raise NotImplementedError(f"compose {subcommand[0]}")
        return await self._host_exec(shlex.join(["docker", *words]), timeout_sec)

    async def _place(self, path: str) -> str:
        service, _, inside = path.partition(":")
        return path if path.startswith("/") else f"{await self._container(service)}:{inside}"

    @override
    async def _host_exec(
        self, command: str, timeout_sec: int | None = None, variables: dict[str, str] | None = None
    ) -> ExecResult:
        try:
            result = await self._env._sandbox.commands.run(
                command, user="root", envs=variables, timeout=timeout_sec or 0
            )
        except CommandExitException as failure:
            result = failure
        return ExecResult(stdout=result.stdout, stderr=result.stderr, return_code=result.exit_code)

    @override
    async def _stage_file_to_host(self, source_path: Path | str, host_path: str) -> None:
        await E2BEnvironment.upload_file(self._env, source_path, host_path)

    @override
    async def _stage_dir_to_host(self, source_dir: Path | str, host_dir: str) -> None:
        await E2BEnvironment.upload_dir(self._env, source_dir, host_dir)

    @override
    async def _fetch_file_from_host(self, host_path: str, target_path: Path | str) -> None:
        await E2BEnvironment.download_file(self._env, host_path, target_path)

    @override
    async def _fetch_dir_from_host(self, host_dir: str, target_dir: Path | str) -> None:
        await E2BEnvironment.download_dir(self._env, host_dir, target_dir)


def _image_words(part: object, inside: bool = False) -> Iterator[str]:
    """Yields the words of a Compose file that say what its images are."""
    if isinstance(part, dict):
        for key, value in part.items():
            yield from _image_words([key, value], inside or key in ("build", "image"))
    elif isinstance(part, list):
        for item in part:
            yield from _image_words(item, inside)
    elif inside:
        yield from re.findall(r"\w+", str(part))


async def _disk_mb(name: str) -> int | None:
    """Of a template or a snapshot, if there is one."""
    reply = await run_async(AsyncNode().connection_config, send(Request("GET", f"/images/{segment(name)}"), 404))
    return int(reply.json()["diskSizeMB"]) if reply.is_success else None

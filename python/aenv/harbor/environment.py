# Harbor wraps its methods in retries, which gives them other types.
# mypy: disable-error-code=override
from pathlib import Path
from typing import Any, override

from harbor.environments.base import ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities
from harbor.environments.compose_service_ops import ComposeServiceOpsMixin
from harbor.environments.definition import COMPOSE_FILE_NAME, require_agent_environment_definition
from harbor.environments.e2b import E2BEnvironment, E2BOptions
from pydantic import Field

from ..sandbox import AsyncSandbox
from .compose import Project


class Options(E2BOptions):
    docker_template: str = Field(default="docker", description="The template, with Docker running, for Compose tasks.")


class Environment(ComposeServiceOpsMixin, E2BEnvironment):
    """Is Harbor's E2B environment on our sandboxes. A task with a Compose file gets a sandbox that runs Docker."""

    options_model = Options
    options: Options
    _project: Project | None = None

    @property
    @override
    def _uses_compose(self) -> bool:
        return (self.environment_dir / COMPOSE_FILE_NAME).exists() or bool(self.extra_docker_compose_paths)

    @property
    @override
    def capabilities(self) -> EnvironmentCapabilities:
        return super().capabilities.model_copy(update={"docker_compose": True, "network_allowlist_ipv4_cidrs": True})

    @override
    def _validate_definition(self) -> None:
        if self._uses_compose and self.options.prebuilt_template_id:
            raise ValueError("prebuilt_template_id has no effect on a Compose task; see docker_template")
        elif not self.options.prebuilt_template_id:
            require_agent_environment_definition(
                self.environment_dir,
                docker_image=self.task_env_config.docker_image,
                extra_docker_compose_paths=self.extra_docker_compose_paths,
            )

    @override
    async def _create_sandbox(self) -> None:
        await super()._create_sandbox()
        assert self._sandbox
        self._sandbox = await AsyncSandbox.connect(self._sandbox.sandbox_id, timeout=self._sandbox_timeout_sec)

    @override
    async def start(self, force_build: bool) -> None:
        if not self._uses_compose:
            await super().start(force_build)
            return
        self._project = Project(self, force_build)
        await self._project.start()

    @override
    def _compose_service_transport(self, service: str | None) -> Project:
        if not self._project:
            raise self._compose_unsupported(service)
        return self._project

    @override
    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if not self._project:
            return await super().exec(command, cwd, env, timeout_sec, user)
        cwd = cwd or self.task_env_config.workdir
        return await self._project.exec(command, cwd, self._merge_env(env), timeout_sec, self._resolve_user(user))

    def _files(self) -> Any:
        """What holds the task's files: its main container, or else the sandbox."""
        return self._project or super()

    @override
    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self._files().upload_file(source_path, target_path)

    @override
    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._files().upload_dir(source_dir, target_dir)

    @override
    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self._files().download_file(source_path, target_path)

    @override
    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self._files().download_dir(source_dir, target_dir)

    @override
    async def is_dir(self, path: str, user: str | int | None = None) -> bool:
        return bool(await self._files().is_dir(path, user))

    @override
    async def is_file(self, path: str, user: str | int | None = None) -> bool:
        return bool(await self._files().is_file(path, user))

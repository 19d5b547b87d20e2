from .models import Ending


class InfrastructureError(Exception):
    """The service has failed, so the rollout says nothing about the model: drop it, and do not score it 0.

    It is no SandboxException, so that code which scores those does not catch it. `ending` is None unless the sandbox
    is known to have ended.
    """

    def __init__(self, message: str, ending: Ending | None = None) -> None:
        super().__init__(message)
        self.ending = ending


class BulkError(Exception):
    """A call on many things has done some of them. `failed` says why not, for each of the others."""

    def __init__(self, done: list[str], failed: dict[str, str]) -> None:
        super().__init__(done, failed)
        self.done, self.failed = done, failed

    def __str__(self) -> str:
        first = "; ".join(f"{name}: {why}" for name, why in list(self.failed.items())[:3])
        return f"{len(self.failed)} failed, and {len(self.done)} did not: {first}"

"""What a context needs of a language, and the events that it reports."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

Env = dict[str, str]
Event = dict[str, Any]
Emit = Callable[[Event], None]


def output(stream: str, text: str) -> Event:
    return {"type": stream, "text": text, "timestamp": time.time_ns()}


def error(name: str, value: str, traceback: str = "") -> Event:
    return {"type": "error", "name": name, "value": value, "traceback": traceback}


def count(executions: int) -> Event:
    return {"type": "number_of_executions", "execution_count": executions}


class KernelDied(Exception):
    """The process has ended, and the context's state with it."""


class Kernel(ABC):
    """One process. Only interrupt and kill may overlap another call."""

    @abstractmethod
    async def start(self, cwd: str, env: Env) -> None:
        """Returns once it can run code."""

    @abstractmethod
    async def alive(self) -> bool: ...

    @abstractmethod
    async def change_env(self, changed: Env, removed: list[str], emit: Emit) -> None: ...

    @abstractmethod
    async def run(self, code: str, emit: Emit) -> None:
        """Returns after the code's last event, or raises KernelDied."""

    @abstractmethod
    async def interrupt(self) -> None:
        """Acts as Ctrl-C does. Code that has not yet begun may miss it."""

    @abstractmethod
    async def kill(self) -> None:
        """Ends the process and its group."""

    @abstractmethod
    async def close(self) -> None:
        """Kills it and frees what it holds, even after a failed start."""

"""The HTTP API that E2B's code interpreter SDKs speak."""

import asyncio
import json
import os
from typing import Any

from context import LANGUAGES, Call, Context
from kernel import Env, Event, KernelDied
from tornado.httpclient import AsyncHTTPClient
from tornado.ioloop import PeriodicCallback
from tornado.web import Application, HTTPError, RequestHandler

DAEMON_ENVS = "http://127.0.0.1:49983/envs"
TOKEN = "X-Access-Token"
ALIASES = {"py": "python", "python3": "python", "sh": "bash", "shell": "bash"}
KEEPALIVE_MS = 5000


class Contexts:
    """All contexts by ID, and the one of each language that calls get if they name none."""

    def __init__(self, home: str) -> None:
        self.home = home
        self.by_id: dict[str, Context] = {}
        self._defaults: dict[str, str] = {}

    def default(self, language: str) -> Context:
        if self._defaults.get(language) not in self.by_id:
            context = Context(language, self.home)
            self.by_id[context.id], self._defaults[language] = context, context.id
        return self.by_id[self._defaults[language]]


class Refusal(HTTPError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(status)
        self.message = message


class Route(RequestHandler):
    # The SDKs send the token only to run code.
    needs_token = False

    def initialize(self, contexts: Contexts) -> None:
        self.contexts = contexts

    async def prepare(self) -> None:
        """Asks the guest's daemon for the variables, with the caller's token.

        Only the daemon knows the right one, and both change with every fork. It asks no token of
        a program in the guest, so a missing one has to be sent as a wrong one.
        """
        token = self.request.headers.get(TOKEN) or ("missing" if self.needs_token else "")
        reply = await AsyncHTTPClient().fetch(
            DAEMON_ENVS, headers={TOKEN: token}, raise_error=False, connect_timeout=0, request_timeout=0
        )
        if reply.code == 401:
            raise Refusal(401, f"{TOKEN} is missing or wrong")
        if reply.code != 200:
            raise Refusal(503, f"the guest's daemon answered with status {reply.code}")
        self.sandbox_env: Env = json.loads(reply.body) or {}

    def write_error(self, status_code: int, **kwargs: Any) -> None:
        cause = kwargs["exc_info"][1]
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.finish(cause.message if isinstance(cause, Refusal) else str(cause))

    def reply(self, value: object) -> None:
        self.set_header("Content-Type", "application/json")
        self.write(json.dumps(value))

    def fields(self, **kinds: type) -> dict[str, Any]:
        """Returns these fields of the JSON body, with None for those that are absent."""
        try:
            body = json.loads(self.request.body or b"{}")
            json.dumps(body, ensure_ascii=False).encode()  # refuses half a surrogate pair
        except ValueError as cause:
            raise Refusal(400, f"the body is not valid JSON: {cause}") from None
        if not isinstance(body, dict):
            raise Refusal(400, "the body must be a JSON object")
        for name, kind in kinds.items():
            if not isinstance(body.setdefault(name), kind | None):
                raise Refusal(400, f"{name} must be {'a string' if kind is str else 'an object'}")
        return body

    def find(self, context_id: str) -> Context:
        if context_id not in self.contexts.by_id:
            raise Refusal(404, f"there is no context {context_id[:64]!r}")
        return self.contexts.by_id[context_id]

    async def start(self, context: Context) -> None:
        try:
            await context.start(self.sandbox_env)
        except (KernelDied, OSError) as cause:
            raise Refusal(500, f"the context did not start: {cause}") from None


def language_of(name: str | None) -> str:
    language = (name or "python").lower()
    language = ALIASES.get(language, language)
    if language not in LANGUAGES:
        raise Refusal(400, f"this template runs {' and '.join(LANGUAGES)}, not {language[:64]!r}")
    return language


def checked_env(env: dict[str, Any]) -> Env:
    for name, value in env.items():
        if not name or "=" in name or "\0" in name:
            raise Refusal(400, f"{name[:64]!r} cannot be the name of a variable")
        if not isinstance(value, str) or "\0" in value:
            raise Refusal(400, f"the variable {name[:64]!r} must be a string without NUL")
    return env


class Execute(Route):
    needs_token = True

    def initialize(self, contexts: Contexts) -> None:
        super().initialize(contexts)
        self.abandoned = asyncio.Event()

    def on_connection_close(self) -> None:
        self.abandoned.set()

    def emit(self, event: Event) -> None:
        if not self.abandoned.is_set():
            self.write(json.dumps(event) + "\n")
            self.flush()

    async def post(self) -> None:
        body = self.fields(code=str, context_id=str, language=str, env_vars=dict)
        if body["code"] is None:
            raise Refusal(400, "code is missing")
        if body["context_id"] and body["language"]:
            raise Refusal(400, "give context_id or language, not both")
        call = Call(body["code"], self.sandbox_env, checked_env(body["env_vars"] or {}), self.emit, self.abandoned)
        if body["context_id"]:
            context = self.find(body["context_id"])
        else:
            context = self.contexts.default(language_of(body["language"]))
        self.set_header("Content-Type", "application/x-ndjson")
        self.flush()
        # After a pause or a fork, only a write shows that the client is gone.
        keepalive = PeriodicCallback(lambda: self.emit({"type": "keepalive"}), KEEPALIVE_MS)
        keepalive.start()
        try:
            await context.execute(call)
        finally:
            keepalive.stop()
        self.emit({"type": "end_of_execution"})


class AllContexts(Route):
    def get(self) -> None:
        self.reply([context.describe() for context in self.contexts.by_id.values()])

    async def post(self) -> None:
        body = self.fields(language=str, cwd=str)
        cwd = os.path.normpath(os.path.join(self.contexts.home, body["cwd"] or ""))
        if not (os.path.isdir(cwd) and os.access(cwd, os.X_OK)):
            raise Refusal(400, f"cwd {cwd[:256]!r} is not a directory that the user can enter")
        context = Context(language_of(body["language"]), cwd)
        await self.start(context)
        self.contexts.by_id[context.id] = context
        self.reply(context.describe())


class OneContext(Route):
    async def delete(self, context_id: str) -> None:
        await self.contexts.by_id.pop(self.find(context_id).id).remove()


class Restart(Route):
    async def post(self, context_id: str) -> None:
        await self.start(self.find(context_id))


class Health(RequestHandler):
    def get(self) -> None:
        self.write("OK")


def application(contexts: Contexts) -> Application:
    shared = {"contexts": contexts}
    return Application(
        [
            ("/health", Health),
            ("/execute", Execute, shared),
            ("/contexts", AllContexts, shared),
            ("/contexts/([^/]+)", OneContext, shared),
            ("/contexts/([^/]+)/restart", Restart, shared),
        ]
    )

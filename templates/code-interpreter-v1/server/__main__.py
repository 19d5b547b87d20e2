"""The code interpreter's server. Contexts begin in the directory that it starts in."""

import asyncio
import os
import signal

from routes import Contexts, application
from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets

PORT = 49999


async def main() -> None:
    # A program started with `&` ignores SIGINT, and bash would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Callers queue until Python is ready, so a template is captured with it running.
    sockets = bind_sockets(PORT, "0.0.0.0")
    contexts = Contexts(os.getcwd())
    await contexts.default("python").start({})
    HTTPServer(application(contexts)).add_sockets(sockets)
    await asyncio.Event().wait()


asyncio.run(main())

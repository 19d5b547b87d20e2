"""Needs a node with TLS and wildcard DNS, and no E2B_SANDBOX_URL."""

import os
import ssl
from pathlib import Path

import httpx
import pytest
from helpers import PATIENCE, serve


@pytest.fixture
def browser():
    assert "E2B_SANDBOX_URL" not in os.environ
    with httpx.Client(http2=True, verify=ssl.create_default_context(), timeout=PATIENCE) as client:
        yield client


def test_get_host(sandbox, browser):
    serve(sandbox)
    host = sandbox.get_host(8000)
    reply = browser.get(f"https://{host}/path")
    assert reply.http_version == "HTTP/2"
    assert reply.text.startswith(f"GET /path HTTP/1.1\r\nHost: {host}\r\n")
    sandbox.kill()
    assert browser.get(f"https://{host}").json()["message"] == "The sandbox was not found"


def test_files(shared, browser):
    data = bytes(range(256)) * 8192
    shared.files.write("file", data)
    url = shared.download_url("file")
    assert url.startswith(f"https://49983-{shared.sandbox_id}.{os.environ['E2B_DOMAIN']}/")
    assert browser.get(url).content == shared.files.read("file", format="bytes") == data


def test_commands_share_a_connection(shared):
    def descriptors():
        return len(list(Path("/proc/self/fd").iterdir()))

    shared.commands.run("true")
    before = descriptors()
    handles = [shared.commands.run("-", shell=["/bin/cat"], background=True, stdin=True, timeout=0) for _ in range(10)]
    assert descriptors() - before < 5, "HTTP/1.1 would take a connection for each"
    for handle in handles:
        handle.send_stdin(str(handle.pid))
        handle.close_stdin()
        assert handle.wait().stdout == str(handle.pid)

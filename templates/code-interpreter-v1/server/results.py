"""Turns IPython's MIME bundles into the SDK's results."""

import ast
import contextlib
from typing import Any

from formats import FRAME
from kernel import Event

FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    FRAME: "data",
}


def result(bundle: dict[str, Any], main: bool) -> Event:
    fields = {FIELDS[mime]: value for mime, value in bundle.items() if mime in FIELDS}
    if isinstance(fields.get("text"), str):
        fields["text"] = unquoted(fields["text"])
    extra = {mime: value for mime, value in bundle.items() if mime not in FIELDS}
    return {"type": "result", "is_main_result": main, "extra": extra, **fields}


def unquoted(text: str) -> str:
    """A string's text is the string itself, and not its repr."""
    if text.startswith(("'", '"')):
        with contextlib.suppress(SyntaxError, ValueError):
            if isinstance(value := ast.literal_eval(text), str):
                return value
    return text

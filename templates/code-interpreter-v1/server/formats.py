"""Runs inside each IPython kernel, and adds the formats that the SDK has beyond Jupyter's."""

import json
import math
from typing import Any

FRAME = "application/vnd.aenv.frame+json"
MAX_FRAME_VALUES = 1_000_000


def as_json(value: object) -> object:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        return None


def scalar(value: object) -> object:
    plain = isinstance(value, int | str) or isinstance(value, float) and math.isfinite(value)
    return value if plain else str(value)


def as_columns(frame: Any) -> dict[str, object] | None:
    if frame.size > MAX_FRAME_VALUES:
        return None
    columns = {
        str(name): [None if absent else scalar(v) for v, absent in zip(column.tolist(), column.isna(), strict=True)]
        for name, column in frame.items()
    }
    return {FRAME: columns}


def install(shell: Any) -> None:
    for kind in (dict, list):
        shell.display_formatter.formatters["application/json"].for_type(kind, as_json)
    # By name, so that pandas loads only when it is used. Its version 3 has moved the class.
    for module in ("pandas", "pandas.core.frame"):
        shell.display_formatter.mimebundle_formatter.for_type_by_name(module, "DataFrame", as_columns)

"""E2B's sandboxes, with what an aenv node adds for training. See docs/reference/python.md."""

from .errors import BulkError, InfrastructureError
from .models import (
    Checkpoint,
    Diff,
    Drive,
    Ending,
    Event,
    File,
    FileChange,
    Footprint,
    Snapshot,
    Status,
    Usage,
    UsageGroup,
    UsageReport,
)
from .node import AsyncNode, Node
from .sandbox import AsyncSandbox, Sandbox

__all__ = [
    "AsyncNode",
    "AsyncSandbox",
    "BulkError",
    "Checkpoint",
    "Diff",
    "Drive",
    "Ending",
    "Event",
    "File",
    "FileChange",
    "Footprint",
    "InfrastructureError",
    "Node",
    "Sandbox",
    "Snapshot",
    "Status",
    "Usage",
    "UsageGroup",
    "UsageReport",
]

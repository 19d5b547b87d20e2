"""An environment for Harbor: `harbor run --env aenv.harbor:Environment`. See docs/guides/harbor.md."""

from .environment import Environment

__all__ = ["Environment"]

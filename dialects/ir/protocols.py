"""What a pass and a target must offer. Neither needs a base class."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from dotfuse.dialects.ir.module import Module


class Pass(Protocol):
    """A step that rewrites a program. Any object with a `name` and an `apply` is one."""

    @property
    def name(self) -> str:
        """What messages call it."""

    def apply(self, module: Module) -> None:
        """Edits one module in place. It is called on every module that is not marked bypass."""


class Target(Protocol):
    """What a program is compiled for. Any object with `name`, `passes` and `context` is one."""

    @property
    def name(self) -> str:
        """What messages call it."""

    @property
    def passes(self) -> Sequence[Pass]:
        """The passes that `Program.compile` runs, in order."""

    @property
    def context(self) -> object:
        """Any object that its operators need. Each compiled program gets its own deep copy."""

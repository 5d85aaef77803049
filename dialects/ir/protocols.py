"""What a pass and a target must offer. Neither needs a base class."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from dotfuse.dialects.ir.module import Module


class Pass(Protocol):
    @property
    def name(self) -> str: ...

    def apply(self, module: Module) -> None:
        """Edits one module in place. It is called on every module that is not marked bypass."""


class Target(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def passes(self) -> Sequence[Pass]: ...

    @property
    def context(self) -> object:
        """State for operators. Each program that is compiled gets its own deep copy."""

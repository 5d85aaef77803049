"""Modules as text. Printed in full, a module parses back to an equal one."""

from __future__ import annotations

import base64
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from dotfuse.dialects.dims import Dim
from dotfuse.dialects.ir.builtins import Literal, Parameter, Return
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.operator import Operator
from dotfuse.dialects.spelling import is_word, quote, spell

if TYPE_CHECKING:
    from dotfuse.dialects.ir.module import Module

LARGEST_LISTED = 64
"""A literal with more elements is a weight: it is elided, or written as bytes."""

WeightWriter: TypeAlias = Callable[[Array], str]


def format_module(module: Module, *, full: bool = False, origins: bool = False) -> str:
    """The module, then every one that it refers to."""
    return Printer(module, _as_bytes if full else None, origins).text()


def format_instructions(module: Module, instructions: Iterable[Instruction]) -> str:
    """The lines that these instructions have in their printed module."""
    printer = Printer(module)

    def line(instruction: Instruction) -> str:
        if instruction is module.end:
            return "End instruction"
        if instruction not in module:
            return "Instruction not part of module"
        return printer.line(instruction)

    return "\n".join(map(line, instructions))


def format_operator(op: Operator) -> str:
    """The name, and the attributes that are types or differ from their defaults."""
    fields = getattr(op, "__dataclass_fields__", {})
    changed = [
        f"{name}={_attribute(value)}"
        for name, value in op.attributes().items()
        if isinstance(value, DType)
        or name not in fields
        or repr(value) != repr(fields[name].default)
    ]
    name = op.name if isinstance(op, Return) else spell(op.name)
    return f"{name}[{','.join(changed)}]" if changed else name


class Printer:
    """Names the values and the modules under one root, and writes their lines."""

    def __init__(
        self, root: Module, write_weight: WeightWriter | None = None, origins: bool = False
    ) -> None:
        self._modules = root.walk()
        self._write_weight, self._origins = write_weight, origins
        self._labels: dict[int, str] = {}
        self.names: dict[Instruction, str] = {}
        seen: Counter[str] = Counter()
        for module in self._modules:
            seen[module.name] += 1
            suffix = f"@{seen[module.name]}" if seen[module.name] > 1 else ""
            self._labels[id(module)] = spell(module.name) + suffix
            for position, instruction in enumerate(module):
                own = instruction.op.parameter if isinstance(instruction.op, Parameter) else ""
                self.names[instruction] = own if is_word(own) else f"@{position}"

    def text(self) -> str:
        dims = (*self._modules[0].dims, *self._modules[0].measured_dims)
        blocks = ["\n".join(map(_declaration, dims))] if dims else []
        for module in self._modules:
            header = f"module {self._labels[id(module)]}{' bypass' if module.bypass else ''}"
            needs = (
                f"require {x}{self._from(origin)}" for x, origin in module.requirements.items()
            )
            blocks.append("\n".join([header, *needs, *map(self.line, module)]))
        return "\n\n".join(blocks)

    def line(self, instruction: Instruction) -> str:
        op = instruction.op
        if isinstance(op, Parameter):
            text = f"@param:{spell(op.parameter)}"
        elif isinstance(op, Literal):
            text = f"@literal{{{self._literal(op.value)}}}"
        else:
            inputs = (self.names.get(value, "@foreign") for value in instruction.inputs)
            text = f"{format_operator(op)}({', '.join(inputs)})"
        if instruction.modules:
            text += f", [{', '.join(self._labels[id(m)] for m in instruction.modules)}]"
        if not isinstance(op, Return):
            text = f"{self.names[instruction]} = {text} -> {instruction.shape}"
        return text + self._from(instruction.origin)

    def _from(self, origin: tuple[str, ...]) -> str:
        return f" from {', '.join(map(quote, origin))}" if self._origins and origin else ""

    def _literal(self, value: Array) -> str:
        if value.size > LARGEST_LISTED:
            return "..." if self._write_weight is None else self._write_weight(value)
        dtype = DType.of(value.dtype)
        if not dtype.is_float:
            return ", ".join(map(_attribute, value.ravel().tolist()))
        with np.errstate(all="ignore"):
            shown = value.astype(np.float32) if dtype.is_narrow_float else value
            numbers = [str(number) for number in shown.ravel()]
            exact = np.array(numbers, np.float64).astype(value.dtype).tobytes() == value.tobytes()
        return ", ".join(numbers) if exact else _as_bytes(value)  # A NaN has many bit patterns.


def _declaration(dim: Dim) -> str:
    limit = "" if dim.max == Dim().max else f"max={dim.max},"
    return f"dim {dim}[min={dim.min},{limit}typical={dim.typical}]"


def _as_bytes(value: Array) -> str:
    return f'base64="{base64.b64encode(value.tobytes()).decode()}"'


def _attribute(value: Any) -> str:
    match value:
        case None:
            return "null"
        case bool():
            return str(value).lower()
        case str():
            return quote(value)
        case tuple():
            return "{" + ",".join(map(_attribute, value)) + "}"
        case Operator():
            return format_operator(value)
    return str(value)

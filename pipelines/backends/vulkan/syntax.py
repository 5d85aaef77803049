"""SPIR-V's attributes and types as data, and a way to add its ops.

MLIR's bindings show them only as text. Text of another form than the one expected is an error, so
that no correction is left out in silence.
"""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass
from types import ModuleType

from iree.compiler import ir

from dotfuse.pipelines.iree.process import IreeError

# The bindings lack this module, and would search the disk for it at each op or type that they show.
_DIALECT = "iree.compiler.dialects.spirv"
sys.modules.setdefault(_DIALECT, ModuleType(_DIALECT))


@dataclass
class Requirements:
    """What a shader declares that it needs of a driver."""

    version: str
    capabilities: list[str]
    extensions: list[str]

    @staticmethod
    def of(shader: ir.Operation) -> Requirements:
        triple = shader.attributes["vce_triple"]
        version, *lists = _fields(r"#spirv\.vce<(v[\d.]+), \[(.*)\], \[(.*)\]>", triple)
        return Requirements(version, *(re.findall(r"\w+", names) for names in lists))

    def declare(self, shader: ir.Operation) -> None:
        capabilities, extensions = map(", ".join, (self.capabilities, self.extensions))
        shader.attributes["vce_triple"] = ir.Attribute.parse(
            f"#spirv.vce<{self.version}, [{capabilities}], [{extensions}]>"
        )


def flags_of(op: ir.Operation, name: str) -> list[str]:
    """The bits that are set in an attribute, which may be absent."""
    if name not in op.attributes:
        return []
    (flags,) = _fields(r"#spirv\.\w+<([\w|]+)>", op.attributes[name])
    return [flag for flag in flags.split("|") if flag != "None"]


def add_flags(op: ir.Operation, name: str, kind: str, *flags: str) -> None:
    listed = "|".join([*flags_of(op, name), *flags])
    op.attributes[name] = ir.Attribute.parse(f"#spirv.{kind}<{listed}>")


def storage_class(pointer: ir.Value) -> str:
    return _fields(r"!spirv\.ptr<.*, (\w+)>", pointer.type)[0]


def as_bf16(matrix: ir.Type) -> ir.Type:
    """The type of a cooperative matrix of f16, with bf16 elements instead."""
    lens, use = _fields(r"!spirv\.coopmatrix<(\d+x\d+)xf16, (.*)>", matrix)
    return ir.Type.parse(f"!spirv.coopmatrix<{lens}xbf16, {use}>")


def emit(name: str, kind: ir.Type, *operands: ir.Value, **attributes: ir.Attribute) -> ir.Value:
    return ir.Operation.create(f"spirv.{name}", [kind], list(operands), attributes).result


def _fields(pattern: str, printed: ir.Attribute | ir.Type) -> tuple[str, ...]:
    if (found := re.fullmatch(pattern, str(printed))) is None:
        raise IreeError(f"IREE's SPIR-V holds {printed}, which dotfuse does not know how to read")
    return found.groups()

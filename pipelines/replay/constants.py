"""Finding where in the files the content of a constant buffer will be."""

from __future__ import annotations

from iree.compiler import ir

from dotfuse.pipelines.replay.values import (
    Irregular,
    integer,
    is_result_of,
    operations,
    source,
    split,
    text,
)
from dotfuse.runtime.plan import Constant

_IMPORT = "hal.allocator.import"


class Constants:
    def __init__(self) -> None:
        self._names: dict[ir.Attribute, str] = {}

    def locate(self, buffer: ir.Value) -> Constant:
        """`buffer` is what an initializer stores: a parameter, or embedded data.

        IREE tries to import embedded data in place, and otherwise copies it. The branches join.
        """
        if is_result_of(buffer, "io_parameters.load"):
            return _parameter(buffer)
        imports = [value for value in _arriving(buffer) if is_result_of(value, _IMPORT)]
        if len(imports) != 1:
            raise Irregular
        *_, data, offset, size = source(imports[0], _IMPORT).operands
        member = self._make_member(source(data, "util.buffer.constant"))
        return Constant(member, integer(offset), integer(size))

    def _make_member(self, data: ir.Operation) -> str:
        """Data with a media type gets a member of the archive, which equal data shares."""
        name = self._names.setdefault(data.attributes["value"], f"constants_{len(self._names)}")
        data.attributes["name"] = ir.StringAttr.get(name)
        data.attributes["mime_type"] = ir.StringAttr.get("application/octet-stream")
        return f"{name}.bin"


def _parameter(buffer: ir.Value) -> Constant:
    load = buffer.owner.operation
    lengths = list(load.attributes["operandSegmentSizes"])
    *_, keys, offsets, _, _, sizes = split(list(load.operands), lengths)
    position = ir.OpResult(buffer).result_number
    key = text(source(keys[position], "util.buffer.constant"), "value")
    return Constant(key, integer(offsets[position]), integer(sizes[position]), external=True)


def _arriving(value: ir.Value) -> list[ir.Value]:
    """What conditional branches pass for a block's argument when their condition holds."""
    if not isinstance(value.owner, ir.Block):
        return []
    position = ir.BlockArgument(value).arg_number
    branches = (operations(block)[-1] for block in value.owner.predecessors)
    return [
        branch.operands[1 + position]
        for branch in branches
        if branch.name == "cf.cond_br" and branch.successors[0] == value.owner
    ]

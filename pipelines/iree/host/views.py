"""Tensors as IREE's callers see them, and functions that take and give those."""

from __future__ import annotations

from collections.abc import Sequence

from dotfuse.dialects.ir.shape import Shape
from dotfuse.lowering.types import storage_type
from dotfuse.pipelines.iree.host.text import Function
from dotfuse.runtime.plan import Operand

VIEW = "!hal.buffer_view"


def view_of(function: Function, buffer: str, operand: Operand) -> str:
    extent = function.indices([operand.place.offset, operand.shape.bytes])
    return function.value(
        f"hal.buffer_view.create buffer({buffer} : !hal.buffer)[{extent}] "
        f"{layout(function, operand.shape)} : {VIEW}"
    )


def layout(function: Function, shape: Shape) -> str:
    element = function.value(f"hal.element_type<{storage_type(shape.dtype)}> : i32")
    encoding = function.value("hal.encoding_type<dense_row_major> : i32")
    return f"shape([{function.indices(shape.lens)}]) type({element}) encoding({encoding})"


def call(function: Function, name: str, views: Sequence[str], results: int) -> list[str]:
    kind = f"({types(len(views))}) -> ({types(results)})"
    return function.values(f"util.call @{name}({', '.join(views)}) : {kind}", results)


def header(name: str, inputs: int, results: int) -> str:
    arguments = ", ".join(f"%view{position}: {VIEW}" for position in range(inputs))
    return f"util.func public @{name}({arguments}) -> ({types(results)})"


def returning(views: Sequence[str]) -> str:
    return f"util.return {', '.join(views)} : {types(len(views))}" if views else "util.return"


def types(count: int) -> str:
    return ", ".join([VIEW] * count)

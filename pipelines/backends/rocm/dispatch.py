"""The op that decides a dispatch's schedule, on one chip."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from iree.compiler import ir
from iree.compiler.dialects import iree_gpu

from dotfuse.pipelines.iree.edits import set_schedule


@dataclass(frozen=True)
class Root:
    op: ir.Operation
    chip: iree_gpu.TargetInfo

    @cached_property
    def maps(self) -> list[ir.AffineMap]:
        return [attribute.value for attribute in self.op.attributes["indexing_maps"]]

    @cached_property
    def lens(self) -> list[int]:
        """Of its loops."""
        lens = {
            loop: length
            for operand, indices in zip(self.op.operands, self.maps, strict=True)
            if indices.results
            for loop, length in zip(loops_of(indices), operand.type.shape, strict=True)
        }
        return [lens[loop] for loop in range(self.maps[0].n_dims)]

    @property
    def element(self) -> ir.Type:
        return self.op.operands[0].type.element_type

    @property
    def subgroup_size(self) -> int:
        return int(self.chip.subgroup_size_choices[0])

    @property
    def instructions(self) -> list[str]:
        """The chip's matrix instructions for operands of this type."""
        suffix = f"_{self.element}".upper()
        return [found.name for found in self.chip.mma_intrinsics if found.name.endswith(suffix)]

    def by_loop(self, values: Mapping[int, int], default: int) -> list[int]:
        return [values.get(loop, default) for loop in range(len(self.lens))]

    def configure(self, pipeline: str, threads: int, **tiles: object) -> None:
        set_schedule(
            self.op,
            tiles=lowering_config(**tiles),
            pipeline=f"#iree_gpu.pipeline<{pipeline}>",
            threads=threads,
            subgroup_size=self.subgroup_size,
        )


def loops_of(indices: ir.AffineMap) -> list[int | None]:
    """The loop that each axis follows, or None where it follows a sum, as under a window."""
    return [x.position if isinstance(x, ir.AffineDimExpr) else None for x in indices.results]


def lowering_config(**entries: object) -> str:
    listed = ", ".join(f"{name} = {value}" for name, value in entries.items())
    return f"#iree_gpu.lowering_config<{{{listed}}}>"

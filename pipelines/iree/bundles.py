"""Several scheduled kernels in one executable, where each executable has a cost of its own."""

from __future__ import annotations

from itertools import groupby

from iree.compiler import ir

from dotfuse.pipelines.iree.edits import children, top_level
from dotfuse.pipelines.iree.variants import owner_of


def bundle_kernels(module: ir.Module, most: int) -> None:
    """Edits a module at the end of the phase `flow`. No bundle gets more than `most` kernels.

    They are dealt out in turn, so that the bundles take about as long as each other to compile.
    """
    for owner, sources in groupby(top_level(module, "hal.executable.source"), key=owner_of):
        _bundle(list(sources), most, owner)


def _bundle(sources: list[ir.Operation], most: int, owner: str) -> None:
    count = -(-len(sources) // most)
    for number in range(count):
        bundle, *others = sources[number::count]
        bundle.attributes["sym_name"] = ir.StringAttr.get(f"{owner}bundle{number}")
        _export, functions, _end = children(bundle)
        for ordinal, source in enumerate(others, 1):
            export, inner, _end = children(source)
            export.attributes["ordinal"] = ir.IntegerAttr.get(ir.IndexType.get(), ordinal)
            export.move_before(functions)
            for function in children(inner):
                functions.regions[0].blocks[0].append(function)
            source.erase()

"""The two layouts of a cache whose sequences differ in length: by position, and by arrival."""

from __future__ import annotations

from dataclasses import replace

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.ir.builtins import Parameter, Return
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ops.caches import CachePositions, ExtendCache, counting
from dotfuse.dialects.ops.elementwise import Convert
from dotfuse.pipelines.passes.cleanup import remove_dead_code
from dotfuse.pipelines.passes.rewrite import Replacement, Rewrite, rule


@rule(ExtendCache, CachePositions)
def lay_out_by_position(root: Instruction, build: Builder) -> Replacement:
    """A cache that the caller sees -> its definition, which writes all of it"""
    assert isinstance(root.op, ExtendCache | CachePositions)
    return root.op.expand(build, *root.inputs)


def expand_caches() -> Rewrite:
    return Rewrite("expand_caches", (lay_out_by_position,))


def lay_out_by_arrival(main: Module) -> None:
    """Makes each growing cache a `concat`, if all of them are state that only attention reads.

    One more tensor of state records the position that each row was given.
    """
    results = main.last.op
    shuffled = [x for x in main if isinstance(x.op, ExtendCache) and x.op.any_order]
    caches = [_cache_of(main, x) for x in shuffled]
    if not (isinstance(results, Return) and caches and all(caches)):
        return
    for x in {x: None for cache in caches for x in cache}:
        main.redirect(x, Builder(main, x, x.origin)("concat", *x.inputs[:2], axis=2))
    for number, x in enumerate([x for x in main if isinstance(x.op, CachePositions)]):
        name = f"cache:positions{number}"
        given = _record_positions(main, x, name)
        results = replace(
            results, names=(*results.names, f"{name}:next"), state=(*results.state, name)
        )
        main.last.replace(results, *main.results, given)
    remove_dead_code(main)


def _cache_of(main: Module, read: Instruction) -> list[Instruction]:
    """The `extend_cache` that attention reads and the one returned, unless others see the order."""
    source = read.inputs[0].inputs[0] if isinstance(read.inputs[0].op, Convert) else read.inputs[0]
    if not (isinstance(source.op, Parameter) and isinstance(main.last.op, Return)):
        return []
    ties = dict(zip(main.last.op.state, main.results, strict=False))
    if (result := ties.get(source.op.parameter)) is None or main.results.count(result) > 1:
        return []
    kept = result.inputs[0] if isinstance(result.op, Convert) else result
    is_twin = isinstance(kept.op, ExtendCache) and kept.inputs == read.inputs
    is_private = _readers(source) == {read, kept} and _readers(kept) == {main.last}
    return [read, kept] if is_twin and is_private else []


def _readers(value: Instruction) -> set[Instruction]:
    return {y for x in value.users for y in (_readers(x) if isinstance(x.op, Convert) else [x])}


def _record_positions(main: Module, positions: Instruction, name: str) -> Instruction:
    """Records the position of each row in a tensor of state, and gives that tensor's new value.

    If several rows were given the same position, the last of them holds it.
    """
    assert isinstance(positions.op, CachePositions)
    build, (batch, total) = Builder(main, positions, positions.origin), positions.shape.lens
    apply = build.elementwise
    earlier = main.add_parameter(name, Shape(DType.I32, [batch, positions.op.past]))
    main.move_instruction(earlier, positions)
    starts = build.reshape(positions.inputs[0], [batch, 1])
    given = build(
        "concat", earlier, apply("add", starts, counting(build, positions.op.tokens)), axis=1
    )
    rows = counting(build, batch * total)
    firsts = build("slice", build.reshape(rows, [batch, total]), axes=[1], starts=[0], ends=[1])
    claims = build.reshape(apply("add", given, firsts), [batch * total])
    holders = build("gather", build("scatter", build.splat(0, rows), claims, rows), claims)
    holds = build.reshape(build("equal", holders, rows), [batch, total])
    main.redirect(positions, apply("where", holds, given, DType.I32.limits[1]))
    return given

"""Passes over the graph. `PASSES` maps each one's name to a function that makes it."""

from collections.abc import Callable

from dotfuse.dialects.protocols import Pass
from dotfuse.pipelines.passes.cleanup import DeadCodeElimination, EliminateCommonSubexpression
from dotfuse.pipelines.passes.expand_composites import expand_composites
from dotfuse.pipelines.passes.fusion.pointwise import FusePointwise
from dotfuse.pipelines.passes.fusion.reduce import FuseReduce
from dotfuse.pipelines.passes.fusion.remaining import WrapRemaining
from dotfuse.pipelines.passes.fusion.roots import FuseMlir, WrapRoots
from dotfuse.pipelines.passes.layout import channels_last
from dotfuse.pipelines.passes.simplify import simplify, simplify_views

_FACTORIES: tuple[Callable[..., Pass], ...] = (
    DeadCodeElimination,
    EliminateCommonSubexpression,
    expand_composites,
    simplify,
    simplify_views,
    channels_last,
    FusePointwise,
    FuseMlir,
    WrapRoots,
    FuseReduce,
    WrapRemaining,
)
PASSES: dict[str, Callable[..., Pass]] = {factory().name: factory for factory in _FACTORIES}

"""Passes over the graph. `PASSES` maps each one's name to a function that makes it."""

from collections.abc import Callable

from dotfuse.dialects.ir.protocols import Pass
from dotfuse.pipelines.passes.attention import fuse_attention
from dotfuse.pipelines.passes.caches import expand_caches
from dotfuse.pipelines.passes.cleanup import DeadCodeElimination, EliminateCommonSubexpression
from dotfuse.pipelines.passes.concats import shorten_concats
from dotfuse.pipelines.passes.convolutions import fold_into_convolutions, widen_thin_convolutions
from dotfuse.pipelines.passes.crops import sink_crops
from dotfuse.pipelines.passes.dots import MergeDots, collapse_dots
from dotfuse.pipelines.passes.exact_halves import ExactHalves
from dotfuse.pipelines.passes.expand_composites import expand_composites
from dotfuse.pipelines.passes.fp_to_double import FpToDouble
from dotfuse.pipelines.passes.fusion.pointwise import FusePointwise
from dotfuse.pipelines.passes.fusion.reduce import FuseReduce
from dotfuse.pipelines.passes.fusion.remaining import WrapRemaining
from dotfuse.pipelines.passes.fusion.roots import FuseMlir, WrapRoots
from dotfuse.pipelines.passes.fusion.trips import FuseTrips
from dotfuse.pipelines.passes.key_spans import FindKeySpans
from dotfuse.pipelines.passes.large_weights import SplitWeights
from dotfuse.pipelines.passes.last_logits import KeepLastLogits
from dotfuse.pipelines.passes.layout import channels_last
from dotfuse.pipelines.passes.lengths import GatherMeasures
from dotfuse.pipelines.passes.narrow_storage import narrow_storage
from dotfuse.pipelines.passes.shortcuts import join_shortcuts
from dotfuse.pipelines.passes.simplify import simplify, simplify_views
from dotfuse.pipelines.passes.simplify_qdq import rewrite_quantization, simplify_qdq
from dotfuse.pipelines.passes.sink_reshapes import sink_reshapes
from dotfuse.pipelines.passes.split_reductions import split_reductions, split_variances
from dotfuse.pipelines.passes.tables import TieTables
from dotfuse.pipelines.passes.upsampling import convolve_before_upsampling

_FACTORIES: tuple[Callable[..., Pass], ...] = (
    DeadCodeElimination,
    EliminateCommonSubexpression,
    expand_caches,
    expand_composites,
    simplify,
    simplify_views,
    fuse_attention,
    FindKeySpans,
    fold_into_convolutions,
    collapse_dots,
    simplify_qdq,
    rewrite_quantization,
    convolve_before_upsampling,
    channels_last,
    widen_thin_convolutions,
    join_shortcuts,
    sink_crops,
    sink_reshapes,
    shorten_concats,
    TieTables,
    MergeDots,
    SplitWeights,
    split_variances,
    split_reductions,
    narrow_storage,
    ExactHalves,
    FpToDouble,
    KeepLastLogits,
    FuseTrips,
    FusePointwise,
    FuseMlir,
    WrapRoots,
    FuseReduce,
    WrapRemaining,
    GatherMeasures,
)
PASSES: dict[str, Callable[..., Pass]] = {factory().name: factory for factory in _FACTORIES}
"""Maps the name of each built-in pass to a function that makes it, for `Program.apply`."""

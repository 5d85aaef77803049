"""The order of the passes."""

from __future__ import annotations

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.ir.protocols import Pass
from dotfuse.lowering.kernels.recurrence import has_trip_kernels
from dotfuse.pipelines.passes import PASSES
from dotfuse.pipelines.passes.dots import MergeDots
from dotfuse.pipelines.passes.fusion.roots import FuseMlir, WrapRoots
from dotfuse.pipelines.passes.large_weights import SplitWeights
from dotfuse.pipelines.passes.split_reductions import split_reductions, split_variances

_TIDY = ("simplify", "eliminate_common_subexpression")


def named_passes(*names: str) -> list[Pass]:
    return [PASSES[name]() for name in names]


def canonical_passes() -> list[Pass]:
    """What is best done at full precision, and so comes before any quantization."""
    return named_passes(
        *("expand_composites", *_TIDY),
        *("fuse_attention", "fold_into_convolutions", "collapse_dots", "simplify_qdq"),
        "eliminate_common_subexpression",
    )


def optimization_passes(device: Device | None = None) -> list[Pass]:
    """From any valid program to primitives on tensors, in the form that kernels want."""
    on_gpu = has_gpu_kernels(device)
    early = [*named_passes("expand_caches"), *canonical_passes()]
    early.append(PASSES["tie_tables"](narrow=not on_gpu))
    early += named_passes(
        *(["find_key_spans"] if device else []),
        *(["convolve_before_upsampling"] if on_gpu else []),
        *("channels_last", *_TIDY),
        # Again, for the pads and scales that a transpose kept from their convolution.
        "fold_into_convolutions",
    )
    early += [PASSES["widen_thin_convolutions"](device)] if on_gpu else []
    early += named_passes(
        *(["join_shortcuts"] if _reads_concats(device) else []),
        *("sink_crops", "sink_reshapes", "shorten_concats", "eliminate_common_subexpression"),
    )
    return [
        *early,
        MergeDots(for_gpu=on_gpu),
        *([SplitWeights(device.largest_binding)] if device and device.largest_binding else []),
        split_variances(device),
        split_reductions(device),
        *named_passes("narrow_storage", "eliminate_common_subexpression"),
    ]


def fusion_passes(device: Device | None = None) -> list[Pass]:
    """From an optimized program to one in which all that computes or moves data is an `mlir_op`."""
    kernels = {"for_gpu": has_gpu_kernels(device), "reads_concats": _reads_concats(device)}
    roots: list[Pass] = [FuseMlir(**kernels), WrapRoots(**kernels)]
    others = named_passes("fuse_reduce", "wrap_remaining", "gather_measures")
    trips = ["fuse_trips"] if device and has_trip_kernels(device) else []
    return [*named_passes(*trips, "fuse_pointwise"), *roots, *others]


def _reads_concats(device: Device | None) -> bool:
    """AMD's kernels do not, since their loads take no branches."""
    return device is not None and (device.can(Ability.PTX) or device.can(Ability.SPIRV))


def has_gpu_kernels(device: Device | None) -> bool:
    return device is not None and not device.can(Ability.HOST_CODE)

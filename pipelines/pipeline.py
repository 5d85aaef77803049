"""The order of the passes."""

from __future__ import annotations

from dotfuse.dialects.device import Device
from dotfuse.dialects.protocols import Pass
from dotfuse.pipelines.passes import PASSES

_TIDY = ("simplify", "eliminate_common_subexpression")


def _passes(*names: str) -> list[Pass]:
    return [PASSES[name]() for name in names]


def optimization_passes(device: Device | None = None) -> list[Pass]:
    """From any valid program to primitives on tensors, in the form that kernels want."""
    return _passes("expand_composites", *_TIDY, "channels_last", *_TIDY)


def fusion_passes(device: Device | None = None) -> list[Pass]:
    """From an optimized program to one in which all that computes or moves data is an `mlir_op`."""
    return _passes("fuse_pointwise", "fuse_mlir", "wrap_roots", "fuse_reduce", "wrap_remaining")

"""Tilings for the ROCm dispatches where IREE's own choice is slow or wrong."""

from __future__ import annotations

from iree.compiler import ir
from iree.compiler.dialects import iree_codegen, iree_gpu

from dotfuse.lowering.tensors import nested_ops
from dotfuse.pipelines.backends.rocm.attention import tile_attention
from dotfuse.pipelines.backends.rocm.dispatch import Root
from dotfuse.pipelines.backends.rocm.products import is_product, tile_product


def choose_tiles(module: ir.Module) -> None:
    """Edits a module at the end of IREE's phase `executable-sources`, when each chip has a copy."""
    for variant in iree_codegen.get_executable_variant_ops(module):
        chip = iree_gpu.TargetInfo.get_gpu_target_info(variant.attributes["target"])
        for op in nested_ops(variant):
            if op.name == "iree_linalg_ext.online_attention":
                tile_attention(Root(op, chip))
            elif is_product(op):
                tile_product(Root(op, chip))

"""Choosing the kernel for a contraction or attention on a CPU."""

from __future__ import annotations

from dotfuse.dialects.dims import is_open, possibly
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.networks import Attention
from dotfuse.lowering.kernels.cpu import depthwise, streaming, thin, winograd
from dotfuse.lowering.kernels.cpu.attention import schedule_attention
from dotfuse.lowering.kernels.cpu.products import emit_product
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.job import Job
from dotfuse.lowering.kernels.maps import emit_map
from dotfuse.lowering.kernels.problem import Product


def schedule_on_cpu(job: Job, root: Instruction) -> None:
    """One kernel serves every size, unless some sizes are too thin for a tile of registers."""
    if isinstance(root.op, Attention):
        schedule_attention(job, root)
        return
    if tiling := winograd.tiling_for(root, job.constants):
        winograd.schedule_convolution(job, root, tiling)
        return
    is_thin, emit_thin = thin.suits(root, job.constants), thin.emit_thin
    if not possibly(is_thin > 0):
        is_thin = streaming.suits(root, job.constants, job.device)
        emit_thin = streaming.emit_streaming
    kernels = (("thin", is_thin > 0, emit_thin), ("tiled", is_thin < 1, _emit_contraction))
    for role, runs, emit in kernels:
        if possibly(runs):
            with job.kernel(role if is_open(is_thin) else "", [runs]) as elements:
                emit(elements, root)


def _emit_contraction(elements: Elements, root: Instruction) -> None:
    product = Product.of(root)
    if root.shape.dtype.bits < 8:  # No tile of registers wraps its sums at so few bits.
        emit_map(elements)
    elif not depthwise.is_depthwise(root):
        emit_product(elements, product)
    elif depthwise.fits_registers(root):
        depthwise.emit_depthwise(elements, root)
    else:
        emit_map(elements)

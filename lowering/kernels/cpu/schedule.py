"""Choosing the kernel for a contraction or attention on a CPU."""

from __future__ import annotations

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.networks import Attention
from dotfuse.lowering.kernels.cpu import decoding, depthwise, thin, winograd
from dotfuse.lowering.kernels.cpu.attention import emit_attention
from dotfuse.lowering.kernels.cpu.products import emit_product
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Unschedulable
from dotfuse.lowering.kernels.maps import emit_map
from dotfuse.lowering.kernels.problem import Product


def emit_on_cpu(elements: Elements, root: Instruction) -> None:
    if isinstance(root.op, Attention):
        if root.shape.dtype is DType.F64:
            raise Unschedulable("the attention kernels compute in f32")
        (decoding.emit_attention if decoding.suits(root) else emit_attention)(elements, root)
        return
    product = Product.of(root)
    if root.shape.dtype in (DType.I4, DType.U4):  # No tile of registers wraps its sums at 4 bits.
        emit_map(elements)
    elif points := winograd.points_for(elements, product):
        winograd.emit_convolution(elements, root, points)
    elif thin.is_thin(elements, product):
        thin.emit_thin(elements, product)
    elif not depthwise.is_depthwise(root):
        emit_product(elements, product)
    elif depthwise.fits_registers(root):
        depthwise.emit_depthwise(elements, root)
    else:
        emit_map(elements)

"""Choosing the kernel for an `mlir_op`."""

from __future__ import annotations

from dotfuse.dialects.dims import typical
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.linear import Contraction, Convolution
from dotfuse.dialects.ops.movement import Scatter
from dotfuse.dialects.ops.nested import GetTupleElem
from dotfuse.dialects.ops.networks import Attention
from dotfuse.dialects.ops.reductions import PrefixScanSum, TopK
from dotfuse.lowering.kernels.cpu import extremes
from dotfuse.lowering.kernels.cpu.schedule import schedule_on_cpu
from dotfuse.lowering.kernels.emitter import Unschedulable
from dotfuse.lowering.kernels.gpu.attention import schedule_attention
from dotfuse.lowering.kernels.gpu.patches import emit_patches, takes_patches
from dotfuse.lowering.kernels.gpu.schedule import schedule_product
from dotfuse.lowering.kernels.gpu.tiling import Tuning
from dotfuse.lowering.kernels.gpu.trips import schedule_trip
from dotfuse.lowering.kernels.gpu.windows import emit_windows, lone_window
from dotfuse.lowering.kernels.job import Job, needs_long_indices
from dotfuse.lowering.kernels.maps import emit_map
from dotfuse.lowering.kernels.problem import Product
from dotfuse.lowering.kernels.recurrence import Trip, has_trip_kernels
from dotfuse.lowering.kernels.rows import ROW_ROOTS, schedule_rows
from dotfuse.lowering.kernels.scan import emit_scan
from dotfuse.lowering.kernels.scatter import emit_scatter
from dotfuse.lowering.kernels.stages import stages
from dotfuse.lowering.kernels.topk import emit_topk
from dotfuse.lowering.tensors import parts_of

_FEWEST_TILED_FILTERS = 8
_STANDING_ALONE = {Scatter: emit_scatter, TopK: emit_topk, PrefixScanSum: emit_scan}


def constant_parameters(mlir_op: Instruction, body: Module) -> frozenset[Instruction]:
    """The parameters of its submodule, or of a copy of that, that are bound to literals."""
    bound = zip(body.bound_parameters, mlir_op.inputs, strict=True)
    return frozenset(parameter for parameter, value in bound if value.literal is not None)


def tiled_product(module: Module) -> Product | None:
    """The module's contraction, unless each result is better off in a loop of its own."""
    root = next((found for found in module if isinstance(found.op, Contraction)), None)
    if root is None:
        return None
    product = Product.of(root)
    depthwise = isinstance(root.op, Convolution) and root.op.group > 1
    return None if depthwise and typical(product.b.rows) < _FEWEST_TILED_FILTERS else product


def schedule(job: Job, tuning: Tuning) -> None:
    """Adds the launches that compute the job's results. Raises Unschedulable if none suit."""
    try:
        _schedule_whole(job, tuning)
    except Unschedulable:
        job.discard()
        for stage in stages(job):
            _schedule_whole(stage, tuning)


def _schedule_whole(job: Job, tuning: Tuning) -> None:
    _check_sizes(job)
    root = next((found for found in job.module if type(found.op) in _STANDING_ALONE), None)
    if has_trip_kernels(job.device) and (trip := Trip.of(job.module)):
        schedule_trip(job, trip)
    elif root is None:
        _schedule_fused(job, tuning)
    elif _is_all_that_is_returned(root, job.module):
        _STANDING_ALONE[type(root.op)](job, root)
    else:
        raise Unschedulable(f"{root.name} takes no epilogue")


def _check_sizes(job: Job) -> None:
    """Raises Unschedulable for an empty tensor, or one that is too large for a GPU's indices.

    Only maps and reductions can use 64-bit indices, and only for values that no buffer holds.
    """
    module = job.module
    has_root = any(x.op.has(Trait.ROOT) or type(x.op) in _STANDING_ALONE for x in module)
    takes_long = not has_root and DType.I64 in job.device.types
    stored = {*module.bound_parameters, *module.results}
    for value in module:
        for shape in parts_of(value.shape):
            if shape.elements == 0:
                raise Unschedulable(f"it holds an empty tensor, {shape}, and kernels take none")
        if needs_long_indices(value) and not job.on_cpu and (value in stored or not takes_long):
            raise Unschedulable(
                f"it holds {value.shape}, and this kernel takes at most 2^30 elements in a tensor"
            )


def _is_all_that_is_returned(root: Instruction, module: Module) -> bool:
    parts = [(GetTupleElem(index), (root,)) for index in range(len(root.shape.parts))]
    return module.results == (root,) or [(x.op, x.inputs) for x in module.results] == parts


def _schedule_fused(job: Job, tuning: Tuning) -> None:
    module = job.module
    attention = next((found for found in module if isinstance(found.op, Attention)), None)
    root = attention or next((x for x in module if isinstance(x.op, Contraction)), None)
    product = tiled_product(module)
    if job.on_cpu and root is not None:
        schedule_on_cpu(job, root)
    elif job.on_cpu and extremes.suits(module):
        extremes.schedule_extremes(job)
    elif attention is not None:
        schedule_attention(job, attention)
    elif product and takes_patches(product, job.constants, job.device):
        with job.kernel() as elements:
            emit_patches(elements, product)
    elif product and schedule_product(job, product, tuning):
        return
    elif any(isinstance(found.op, ROW_ROOTS) for found in module):
        schedule_rows(job)
    elif not job.on_cpu and (window := lone_window(module)):
        with job.kernel() as elements:
            emit_windows(elements, window)
    else:
        with job.kernel() as elements:
            emit_map(elements)

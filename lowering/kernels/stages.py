"""An `mlir_op` that no one kernel suits, cut into stages that pass their results through scratch.

This serves attention with very wide heads, and groups that a user's pass has formed.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.composite import Composite
from dotfuse.dialects.ir.builtins import Literal, Parameter, Return
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module, parameter_name
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.elementwise import Elementwise
from dotfuse.dialects.ops.nested import GetTupleElem
from dotfuse.dialects.ops.networks import Attention
from dotfuse.lowering.kernels.bindings import Source, Tensor
from dotfuse.lowering.kernels.job import Job
from dotfuse.lowering.tensors import parts_of


def stages(job: Job) -> Iterator[Job]:
    """Jobs with one root or none, which add their launches to this one's."""
    module, parameters = _expanded(job.module, on_cpu=job.on_cpu)
    stored: dict[Instruction, Source] = {new: job.sources[old] for new, old in parameters.items()}
    constants = {new for new, old in parameters.items() if old in job.constants}
    unwritten = dict(zip(job.results, module.results, strict=True))

    def stage(value: Instruction, results: Sequence[Tensor]) -> Job:
        so_far = replace(job, sources=stored, constants=constants)
        return part_of(so_far, value, results, f"{job.stage_prefix}{len(job.launches)}")

    for value in filter(_is_stored, module):
        results = [tensor for tensor, result in unwritten.items() if result is value][:1]
        tensors = results or [Tensor(part.standard()) for part in parts_of(value.shape)]
        yield stage(value, tensors)
        unwritten.pop(tensors[0], None)
        stored[value] = tensors[0]
        stored.update(
            {x: tensors[x.op.index] for x in value.users if isinstance(x.op, GetTupleElem)}
        )
    for tensor, result in unwritten.items():
        yield stage(result, [tensor])


def part_of(job: Job, value: Instruction, results: Sequence[Tensor], name: str) -> Job:
    """A job that computes one value from this one's sources, and adds its launches to it."""
    body, bound = _computing(value, job.sources, job.module.name)
    return replace(
        job,
        module=body,
        sources={parameter: job.sources[x] for x, parameter in bound.items()},
        results=results,
        constants={parameter for x, parameter in bound.items() if x in job.constants},
        name=name,
    )


def _is_stored(value: Instruction) -> bool:
    """Whether it is a root, or arithmetic that a root would repeat at each of many reads."""
    if _widens_product(value) or any(map(_widens_product, value.users)):
        return _widens_product(value)
    if isinstance(value.op, Elementwise):
        return any(user.op.has(Trait.ROOT) for user in value.users)
    needs_no_kernel = isinstance(value.op, Parameter | Literal | GetTupleElem | Return)
    return not (needs_no_kernel or value.op.has(Trait.VIEW | Trait.MOVES))


def _widens_product(value: Instruction) -> bool:
    """Whether it alone reads a dot, as f32. In one stage with that, it takes the sums unrounded."""
    is_wide = value.name == "convert" and value.shape.dtype is DType.F32
    return is_wide and value.inputs[0].name == "dot" and value.inputs[0].user_count == 1


def _expanded(module: Module, *, on_cpu: bool) -> tuple[Module, dict[Instruction, Instruction]]:
    """A copy with composites in primitives, and whence each parameter came.

    They compute in f32 or wider, but on a GPU attention keeps the operands that matrix cores take.
    """
    copy = Module(module.name)
    build = Builder(copy)
    parameters = {build(old.op): old for old in module.bound_parameters}
    results = build.inline(module, list(parameters))
    copy.add_return([y for x in results for y in (build.unpack(x) if x.shape.is_tuple else [x])])
    for found in list(copy):
        if isinstance(found.op, Composite):
            build = Builder(copy, found, found.origin)
            is_narrow = isinstance(found.op, Attention) and not on_cpu
            wide = found.op.expand(
                build, *(x if is_narrow else build.widen(x) for x in found.inputs)
            )
            copy.replace_instruction(found, build.convert(wide, found.shape.dtype))
            copy.remove_instruction(found)
    return copy, parameters


def _computing(
    value: Instruction, stored: Mapping[Instruction, Source], name: str
) -> tuple[Module, dict[Instruction, Instruction]]:
    """A module that computes a value from stored ones, and its parameter for each that it reads."""
    body = Module(name)
    bound: dict[Instruction, Instruction] = {}
    copies: dict[Instruction, Instruction] = {}

    def copy(x: Instruction) -> Instruction:
        if x not in copies and x in stored:
            parameter = body.add_parameter(parameter_name("x", len(bound)), x.shape.standard())
            copies[x] = bound[x] = parameter
        elif x not in copies:
            copies[x] = Builder(body, origin=x.origin)(x.op, *map(copy, x.inputs))
        return copies[x]

    result = copy(value)
    body.add_return(Builder(body).unpack(result) if result.shape.is_tuple else [result])
    return body, bound

"""Fusing a dot, convolution, attention or pooling with what follows it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from dotfuse.dialects.dims import typical
from dotfuse.dialects.ir.builtins import Parameter
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module, Remark
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.elementwise import Convert, DequantizeLinear
from dotfuse.dialects.ops.linear import Convolution, Dot
from dotfuse.dialects.ops.movement import Concat, Pad
from dotfuse.dialects.ops.nested import GetTupleElem, MlirOp, Pointwise
from dotfuse.dialects.ops.networks import Attention
from dotfuse.dialects.ops.reductions import Reduce
from dotfuse.dialects.ops.views import MultiBroadcast, Reshape, Slice
from dotfuse.dialects.ops.windows import Pooling
from dotfuse.lowering.kernels.cuts import Cut, derived_from, is_cuttable
from dotfuse.lowering.kernels.limits import THIN_ROWS, THIN_TYPES, is_patch_convolution, joins_words
from dotfuse.pipelines.passes.cleanup import ensure_return, explicit_return, remove_dead_code
from dotfuse.pipelines.passes.fusion.criteria import (
    generator_of,
    is_load,
    is_pointwise,
    is_scalar_literal,
    is_store,
    loads_directly,
    rejection,
    steps_of,
)
from dotfuse.pipelines.passes.fusion.group import MAX_BINDINGS, MAX_STEPS, Group, Path, Sweep
from dotfuse.pipelines.passes.fusion.norms import norm_before
from dotfuse.pipelines.passes.fusion.order import hoist_side_inputs
from dotfuse.pipelines.passes.fusion.outline import ModuleNames, in_order, outline
from dotfuse.pipelines.passes.matching import (
    is_constant,
    origins,
    source_of,
    strides_through,
    view_chain,
)

_ATTENTION_MATRICES = 3

_Accepts: TypeAlias = Callable[[Sweep, Group, Instruction], bool]


@dataclass(frozen=True)
class FuseMlir:
    """Joins a root and the `pointwise` instructions after it into one `mlir_op`.

    A `pointwise` that reads several roots joins the last. With `enable_extra` off, only
    convolutions are roots. `for_gpu` adds what only the GPU's kernels take: the norm before a dot
    of a few rows, and epilogues that cut a dot's columns apart. With `reads_concats`, a convolution
    also takes a concat of stored images.
    """

    name = "fuse_mlir"
    enable_extra: bool = True
    for_gpu: bool = False
    reads_concats: bool = False

    def apply(self, module: Module) -> None:
        with explicit_return(module):
            hoist_side_inputs(module)
            self._fuse(module)

    def _fuse(self, module: Module) -> None:
        def accepts(sweep: Sweep, group: Group, pointwise: Instruction) -> bool:
            reason = self._refusal(sweep, group, pointwise)
            if reason is not None:
                message = f"{group.root.name} and {_summary([pointwise])} stay apart: {reason}"
                origin = origins([group.root, pointwise])
                module.remarks.append(Remark(self.name, False, message, origin))
            return reason is None

        names = ModuleNames(module)
        for group in _grow(module, accepts, self.for_gpu):
            epilogue = [member for member in group.members if is_pointwise(member)]
            if epilogue:
                first = epilogue[0]
                message = f"{group.root.name} takes {_summary(epilogue)}"
                parameters = sorted(first.modules[0].get_parameter_shapes())
                input_names = dict(zip(first.inputs, parameters, strict=True))
                name = names.after(first.modules[0])
                fused = _outline(module, group, name, input_names, self)
                message += f" into {fused.modules[0].name}"
                module.remarks.append(Remark(self.name, True, message, fused.origin))
        module.restore_order()

    def _refusal(self, sweep: Sweep, group: Group, pointwise: Instruction) -> str | None:
        if not self.enable_extra and not isinstance(group.root.op, Convolution):
            return "enable_extra is off, so only convolutions fuse"
        if (reason := rejection(pointwise)) is not None:
            return reason
        if not sweep.is_ready(group, pointwise):
            return f"another input needs the {group.root.name} to have finished"
        if not group.has_room(pointwise):
            return f"an mlir_op holds at most {MAX_BINDINGS} tensors and {MAX_STEPS} operators"
        return None


@dataclass(frozen=True)
class WrapRoots:
    """Gives each root that is still alone an `mlir_op` of its own, with the views around it."""

    name = "wrap_roots"
    for_gpu: bool = False
    reads_concats: bool = False

    def apply(self, module: Module) -> None:
        ensure_return(module)
        remove_dead_code(module)
        names = ModuleNames(module)
        for group in _grow(module, lambda *_: False, self.for_gpu):
            _outline(module, group, names.for_group(group.root.name), {}, self)
        module.restore_order()


def _grow(module: Module, accepts: _Accepts, for_gpu: bool) -> Iterator[Group]:
    """Each root with its epilogue. A group is settled only once the earlier ones are outlined.

    A dot first tries to take its slices, and starts again without them if that does not pay.
    """
    cutting = {x for x in module if for_gpu and is_cuttable(x) and x.shape.dtype.size <= 4}
    remarks = len(module.remarks)
    while True:
        groups = _sweep(module, accepts, cutting)
        if not (spoiled := {group.root for group in groups if _cuts_in_vain(group)}):
            break
        cutting -= spoiled
        del module.remarks[remarks:]
    for group in groups:
        group.choose_results()
        yield group


def _sweep(module: Module, accepts: _Accepts, cutting: set[Instruction]) -> list[Group]:
    sweep = Sweep()
    for instruction in module:
        group = sweep.visit(instruction)
        if instruction.op.has(Trait.ROOT):
            extra = 2 if _has_quantized_weights(instruction) else 0
            sweep.start(instruction, reserved=len(instruction.inputs) + extra)
        elif group is None:
            continue
        elif instruction.op.has(Trait.REARRANGES) or (
            group.root in cutting and _cuts_or_joins(group, instruction)
        ):
            if sweep.is_ready(group, instruction) and group.has_room(instruction):
                sweep.join(group, instruction)
        else:
            gathered = isinstance(instruction.op, Pointwise) and is_pointwise(instruction)
            if gathered and accepts(sweep, group, instruction):
                sweep.join(group, instruction)
    return sweep.groups


def _cuts_or_joins(group: Group, instruction: Instruction) -> bool:
    if isinstance(instruction.op, Concat):
        is_cut = any(isinstance(member.op, Slice) for member in group.members)
        return is_cut and all(part in group.members for part in instruction.inputs)
    return isinstance(instruction.op, Slice)


def _cuts_in_vain(group: Group) -> bool:
    """Whether it holds slices that no kernel takes, or that later kernels would read in place."""
    slices = [member for member in group.members if isinstance(member.op, Slice)]
    parts = {x for found in slices for x in (found, *derived_from(found, group.members))}
    readers = (user for part in parts for user in part.users if user not in parts)
    in_place = all(part.op.has(Trait.VIEW) for part in parts) and all(
        x.op.has(Trait.ROOT) or isinstance(x.op, Pointwise | Reduce | MlirOp) for x in readers
    )
    return bool(slices) and (in_place or Cut.of(group.root, group.members) is None)


def _outline(
    module: Module,
    group: Group,
    name: str,
    input_names: dict[Instruction, str],
    options: FuseMlir | WrapRoots,
) -> Instruction:
    def allows(value: Instruction, paths: set[Path]) -> bool:
        in_place = all(isinstance(x.op, MultiBroadcast | Reshape) for path in paths for x in path)
        return is_pointwise(value) and in_place and not is_store(value) and not rejection(value)

    # A name follows its input back through the views that move inside.
    input_names = {source_of(value): wanted for value, wanted in input_names.items()}
    root = group.root
    first: set[Instruction] = set()
    if options.for_gpu and _is_thin(root):
        first = _reserved(group, norm_before(root))
    elif options.for_gpu and is_patch_convolution(root):
        first = _image_loader(root.inputs[0])
    elif options.reads_concats:
        first = _reserved(group, _concat_loader(root))
    group.absorb(allows)
    operands = [_operand_loader(root, position) for position in range(len(root.inputs))]
    operands[0] = first or operands[0]
    return outline(module, group, name, root.op, operands, input_names)


def _reserved(group: Group, loader: set[Instruction]) -> set[Instruction]:
    """What makes an operand, if the group has bindings left for it, which this sets aside."""
    extra = len({x for step in loader for x in step.inputs} - loader) - 1
    if not loader or group.reserved + extra + len(group.inputs) + len(group.results) > MAX_BINDINGS:
        return set()
    group.reserved += extra
    return loader


def _operand_loader(root: Instruction, position: int) -> set[Instruction]:
    """The instructions through which a root reads one operand."""
    chain = view_chain(root.inputs[position])
    if position == 1 and _has_quantized_weights(root):
        chains = [view_chain(value) for value in chain[-1].inputs]
        scalars = {found[-1] for found in chains if is_scalar_literal(found[-1])}
        return {*chain, *scalars, *(view for found in chains for view in found[:-1])}
    if isinstance(root.op, Pooling) and isinstance(chain[0].op, Pad):
        return {chain[0]}
    any_strides = isinstance(root.op, Attention) and position >= _ATTENTION_MATRICES
    if any_strides and (generator := generator_of(chain[0])):
        tensors = [x for step in generator for x in step.inputs if x not in generator]
        if len(tensors) <= 1:  # One binding is reserved for the operand.
            return generator
    for length in range(len(chain), 1, -1):
        if strides_through(chain[:length]) is not None and (
            any_strides or loads_directly(root, chain[:length])
        ):
            return set(chain[: length - 1])
    return set()


def _concat_loader(root: Instruction) -> set[Instruction]:
    """A concat that only this 1x1 convolution reads, if its parts need no kernel to be read."""
    image = root.inputs[0]
    if not isinstance(root.op, Convolution) or root.op.group > 1:
        return set()
    is_one_tap = set(root.inputs[1].shape.lens[1:-1]) == {1}
    if not is_one_tap or image.user_count > 1 or not joins_words(image):
        return set()
    chains = list(map(view_chain, image.inputs))
    for chain in chains:
        strides = strides_through(chain) or (0,)
        source = chain[-1].op
        is_stored = source.has(Trait.ROOT) or isinstance(source, MlirOp | GetTupleElem | Parameter)
        if not is_stored or strides[-1] != 1:
            return set()
    return {image, *(view for chain in chains for view in chain[:-1])}


def _image_loader(image: Instruction) -> set[Instruction]:
    """Any views and a change of type, for a kernel that reads its image element by element."""
    *views, source = view_chain(image)
    converts = is_pointwise(source) and is_load(source) and len(source.inputs) == 1
    return {*views, *view_chain(source.inputs[0])[:-1], source} if converts else set(views)


def _has_quantized_weights(root: Instruction) -> bool:
    """Whether a dot's second operand only decodes 4-bit values, or narrow constants."""
    if not isinstance(root.op, Dot):
        return False
    weights = source_of(root.inputs[1])
    match steps_of(weights):
        case [Instruction(DequantizeLinear(), [stored, *_])]:
            dtype = stored.shape.dtype
            is_constant_byte = dtype in (DType.I8, DType.U8) and all(
                map(is_constant, weights.inputs)
            )
            return is_constant_byte or dtype.bits == 4
        case [Instruction(Convert(DType.F32), [stored])]:
            return stored.shape.dtype is DType.BF16 and is_constant(weights.inputs[0])
    return False


def _is_thin(root: Instruction) -> bool:
    """Whether it is a dot of floats that usually has a few rows, by weights."""
    if not isinstance(root.op, Dot) or root.shape.rank != 2 or root.shape.dtype not in THIN_TYPES:
        return False
    has_weights = _has_quantized_weights(root) or is_constant(root.inputs[1])
    return has_weights and typical(root.shape.lens[0]) <= THIN_ROWS


def _summary(pointwise: list[Instruction]) -> str:
    return ", ".join(step.name for found in in_order(pointwise) for step in steps_of(found))

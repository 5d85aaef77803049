"""Computing a decoder's logits only for its last position."""

from __future__ import annotations

import math
from dataclasses import dataclass

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.shape import MAX_ELEMENTS
from dotfuse.dialects.ops.elementwise import Elementwise
from dotfuse.dialects.ops.linear import Dot
from dotfuse.dialects.ops.nested import GetTupleElem, If, differences
from dotfuse.dialects.ops.networks import Gelu, LayerNorm, LogSoftmax, Softmax
from dotfuse.dialects.ops.reductions import Reduce
from dotfuse.dialects.ops.views import Identity, MultiBroadcast, Reshape
from dotfuse.dialects.program import Program
from dotfuse.pipelines.passes.cleanup import ensure_return, erase_if_dead
from dotfuse.pipelines.passes.rewrite import rebuild

_LOGITS = "logits"


def keep_last_logits(program: Program) -> None:
    """Changes a language model, in place, to compute its output `logits` for the last token only.

    Generation needs no others, so this saves work on a long prompt.
    """
    if not isinstance(program, Program) or program.is_compiled():
        raise InputError("keep_last_logits takes a Program that is not compiled yet")
    program.apply([KeepLastLogits()])


@dataclass(frozen=True)
class KeepLastLogits:
    name = "keep_last_logits"

    def apply(self, module: Module) -> None:
        if module.name != "main":
            return
        ensure_return(module)
        names = module.result_names
        position = names.index(_LOGITS) if _LOGITS in names else 0
        if (_LOGITS not in names and len(names) > 1) or module.results[position].shape.rank < 2:
            raise InputError(f"the model has no output {_LOGITS}[batch,positions,vocabulary]")
        _cut_result(module, position)


def _cut_result(module: Module, position: int) -> None:
    results = list(module.results)
    whole = results[position]
    if whole.shape.rank != 3 or whole.shape.lens[1] == 1:
        return
    if isinstance(whole.op, GetTupleElem) and whole.users == (module.last,):
        (maker,) = whole.inputs
        if isinstance(maker.op, If):  # Merged exports have a whole decoder in each branch.
            dims = dict(zip(differences(maker.modules), maker.op.lengths, strict=True))
            for branch in maker.modules:
                ensure_return(branch)
                _cut_result(branch, whole.op.index)
            maker.replace(If(tuple(dims[pair] for pair in differences(maker.modules))))
            return
    results[position] = _LastPosition(module, whole).of(whole)
    module.replace_instruction(module.last, module.last.op, *results)
    erase_if_dead(module, [whole])


class _LastPosition:
    """Each value that it cuts is, in memory, [batch,positions,...], however it is reshaped.

    The cut moves up through whatever treats positions apart, as long as nothing else needs the
    whole of it.
    """

    def __init__(self, module: Module, result: Instruction) -> None:
        self._build = Builder(module, module.last, result.origin)
        self._batch, self._positions, _ = result.shape.lens
        self._cuts: dict[Instruction, Instruction] = {}
        self._passed: set[Instruction] = set()
        for value in reversed(module):
            is_ours = value.user_count and all(
                user in self._passed and value in (self._operands(user) or ())
                for user in value.users
            )
            if (value is result or is_ours) and self._operands(value) is not None:
                self._passed.add(value)

    def of(self, value: Instruction) -> Instruction:
        if value not in self._cuts:
            self._cuts[value] = (self._pass if value in self._passed else self._slice)(value)
        return self._cuts[value]

    def _axis(self, value: Instruction) -> int | None:
        """The axis that ends with the positions."""
        lens, rows = value.shape.lens, self._batch * self._positions
        return next((i for i in range(len(lens)) if math.prod(lens[: i + 1]) == rows), None)

    def _lens(self, value: Instruction) -> tuple[int, ...]:
        lens, axis = value.shape.lens, self._axis(value)
        assert axis is not None
        return (
            *lens[:axis],
            1 if lens[axis] == self._positions else self._batch,
            *lens[axis + 1 :],
        )

    def _operands(self, value: Instruction) -> tuple[Instruction, ...] | None:
        """The inputs to cut in its place, or None if the cut cannot pass it."""
        if value.shape.is_tuple or (axis := self._axis(value)) is None:
            return None
        op, shape, inputs = value.op, value.shape, value.inputs
        if shape.lens[axis] not in (self._positions, self._batch * self._positions):
            return None
        match op:
            case Elementwise() | Gelu() | Identity():
                return inputs
            case Reduce(_, axes) | LayerNorm(axes):
                return inputs if all(x > axis for x in shape.axes(axes)) else None
            case Softmax(along) | LogSoftmax(along):
                return inputs if shape.axis(along) > axis else None
            case Dot() if (axis, shape.rank) == (0, 2):
                return inputs[:1]
            case Reshape() if (inner := self._axis(inputs[0])) is not None:
                fits = (self._positions, self._batch * self._positions)
                return inputs if inputs[0].shape.lens[inner] in fits else None
            case MultiBroadcast():
                lens = (1,) * (shape.rank - inputs[0].shape.rank) + inputs[0].shape.lens
                if lens[axis] == 1:
                    return ()
                is_aligned = inputs[0].shape.lens[: axis + 1] == shape.lens[: axis + 1]
                return inputs if is_aligned and inputs[0].shape.rank == shape.rank else None
        return None

    def _pass(self, value: Instruction) -> Instruction:
        cut = [self.of(x) for x in self._operands(value) or ()]
        inputs = [*cut, *value.inputs[len(cut) :]]
        if isinstance(value.op, Reshape):
            return self._build.reshape(inputs[0], self._lens(value))
        if isinstance(value.op, MultiBroadcast):
            return self._build.broadcast(inputs[0], self._lens(value))
        return rebuild(self._build, value, *inputs)

    def _slice(self, value: Instruction) -> Instruction:
        build, lens = self._build, self._lens(value)
        rest = math.prod(lens[(self._axis(value) or 0) + 1 :])
        rows = build.reshape(value, (self._batch, self._positions, rest))
        return build.reshape(build("slice", rows, axes=[1], starts=[-1], ends=[MAX_ELEMENTS]), lens)

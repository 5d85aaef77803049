"""Recognizing attention, however an exporter spelled it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Remark
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.elementwise import Convert
from dotfuse.dialects.ops.networks import Attention
from dotfuse.dialects.ops.reductions import Reduce
from dotfuse.dialects.ops.views import MultiBroadcast, Reshape, Transpose
from dotfuse.pipelines.passes.expand_composites import ATTENTION_TYPES
from dotfuse.pipelines.passes.matching import (
    constant_of,
    either_order,
    is_constant,
    number_of,
    origins,
    replay,
    unbroadcast,
    varying_lens,
    view_chain,
)
from dotfuse.pipelines.passes.rewrite import Replacement, Rewrite, rule
from dotfuse.pipelines.passes.simplify import SIMPLIFYING_RULES

_PASS = "fuse_attention"
_MAX_STEPS = 10
_FACTOR_RANGE = 2.0**64
"""Scales between this and its reciprocal leave room in f32 for the scores themselves."""
_HEAD_SPREAD = 128
"""The scales of heads may differ so many times, which is what their queries may then shrink by."""


@dataclass(frozen=True)
class _Step:
    """An instruction between the first dot and the softmax, and the input that has the scores."""

    instruction: Instruction
    scores: Instruction

    @property
    def other(self) -> Instruction:
        first, second = self.instruction.inputs[-2:]
        return second if first is self.scores else first


def _keeps_matrices(value: Instruction) -> bool:
    """Whether this only changes the float type, or regroups the batch axes."""
    if isinstance(value.op, Convert):
        return value.inputs[0].shape.dtype in ATTENTION_TYPES
    if not isinstance(value.op, Reshape):
        return False
    before, after = value.inputs[0].shape, value.shape
    return before.lens[-2:] == after.lens[-2:] and before.elements == after.elements


def _is_moderate(scale: float) -> bool:
    return 1 / _FACTOR_RANGE < scale < _FACTOR_RANGE


def _factor(value: Instruction) -> tuple[Instruction, float] | None:
    """x and c, of x * c or x / (1 / c), for a positive number c."""
    if value.name in ("mul", "div"):
        for x, other in either_order(value):
            number = number_of(other)
            if number is not None and _is_moderate(number):
                return x, number if value.name == "mul" else 1 / number
    return None


def _head_factors(value: Instruction) -> tuple[Instruction, Array] | None:
    """x and c, of x * c, for positive constants of like size that differ only between matrices."""
    for x, other in either_order(value) if value.name == "mul" else ():
        array = constant_of(other)
        if array is not None and array.size > 1 and array.shape[-2:] == (1, 1):
            least, most = float(array.min()), float(array.max())
            if _is_moderate(most) and least * _HEAD_SPREAD >= most:
                return x, array
    return None


def _is_normalized(keys: Instruction) -> bool:
    """Whether they are x / sqrt(sum(x * x)), in any spelling, and so no element exceeds 1."""
    quotient = _behind(keys)
    step = {"div": "sqrt", "mul": "rsqrt"}.get(quotient.name)
    for x, other in either_order(quotient) if step else ():
        root = _behind(other)
        if root.name == step and (total := _behind(root.inputs[0])).name == "reduce_sum":
            square = _behind(total.inputs[0])
            return square.name == "mul" and set(map(_behind, square.inputs)) == {_behind(x)}
    return False


def _behind(value: Instruction) -> Instruction:
    """What it is but for views, changes of type, and the usual guards against a norm of 0."""
    for _ in range(_MAX_STEPS):
        is_guard = value.name in ("add", "max", "clip", "where")
        operands = value.inputs[value.name == "where" :]
        varying = [x for x in operands if not is_constant(x)]
        if len(varying) != 1 or not (
            is_guard or value.name == "convert" or value.op.has(Trait.VIEW)
        ):
            break
        (value,) = varying
    return value


def _row_reduction(value: Instruction, name: str) -> Instruction | None:
    """x, of a broadcast of its reduction along the last axis."""
    match unbroadcast(value):
        case Instruction(Reduce(found, axes), [x]) as reduced if found == name:
            alone = value.user_count == reduced.user_count == 1
            return x if alone and axes == (x.shape.rank - 1,) else None
    return None


def _softmax_input(weights: Instruction) -> Instruction | None:
    """s, of e / sum(e) where e = exp(s - max(s)), if nothing else uses what lies between."""
    if weights.name != "div":
        return None
    powers, total = weights.inputs
    if _row_reduction(total, "reduce_sum") is not powers or powers.name != "exp":
        return None
    (shifted,) = powers.inputs
    if shifted.name != "sub" or (powers.user_count, shifted.user_count) != (2, 1):
        return None
    scores, highest = shifted.inputs
    return scores if _row_reduction(highest, "reduce_max") is scores else None


def _match_weights(value: Instruction) -> tuple[Instruction, bool] | None:
    """The input of the softmax that gives a value, and whether its NaNs become zeros."""
    guarded, readers = False, 1
    for _ in range(_MAX_STEPS):
        if value.user_count != readers or value.shape.dtype not in ATTENTION_TYPES:
            return None
        if _keeps_matrices(value):
            value, readers = value.inputs[0], 1
        elif value.name == "where":
            test, zero, value = value.inputs
            if test.name != "isnan" or test.inputs != (value,) or number_of(zero) != 0:
                return None
            guarded, readers = True, 1 + (test.user_count == 1)
        else:
            scores = _softmax_input(value)
            return None if scores is None else (scores, guarded)
    return None


def _score_inputs(value: Instruction) -> list[Instruction]:
    """The inputs that could be the scores, if this is a step that attention can take over."""
    if _keeps_matrices(value) or value.name == "sub":
        return [value.inputs[0]]
    if (scaled := _factor(value) or _head_factors(value)) is not None:
        return [scaled[0]]
    if value.name not in ("add", "where", "max") or value.inputs[-1] is value.inputs[-2]:
        return []
    pairs = (value.inputs[-2:], value.inputs[:-3:-1])
    return [x for x, other in pairs if value.name == "add" or _is_number(other)]


def _is_number(value: Instruction) -> bool:
    number = number_of(value)
    return number is not None and not math.isnan(number)


def _match_scores(
    value: Instruction, readers: int, budget: int = _MAX_STEPS
) -> tuple[Instruction, list[_Step]] | None:
    """The dot that a value comes from, and the steps from there on, in order."""
    if value.user_count != readers or not budget:
        return None
    if value.name == "dot":
        return value, []
    for scores in _score_inputs(value):
        if (found := _match_scores(scores, 1, budget - 1)) is not None:
            return found[0], [*found[1], _Step(value, scores)]
    return None


@dataclass
class _Scores:
    """The scores of an `Attention`, as its inputs and attributes, taking in one step at a time."""

    build: Builder
    lens: tuple[int, ...]
    scale: float = 1.0
    mask: Instruction | None = None
    fill: float | None = None
    bias: Instruction | None = None
    bias_first: bool = False
    floor: float | None = None
    shares: Instruction | None = None
    """The part of the scale that differs between heads. It is at most 1, and is for the queries."""

    def take(self, step: _Step) -> str | None:
        """Gives the reason if the step cannot be brought to this form."""
        if _keeps_matrices(step.instruction):
            return None
        if self.floor is not None:
            return "its scores change after their maximum with a constant"
        if (scaled := _factor(step.instruction)) is not None:
            return self._multiply(scaled[1])
        if (by_head := _head_factors(step.instruction)) is not None:
            return self._multiply_heads(by_head[1], step.instruction.shape.lens)
        name, number = step.instruction.name, number_of(step.other) or 0.0
        if name == "max":
            self.floor = number
        elif name == "where":
            condition, if_true, _ = step.instruction.inputs
            self._hide(condition if if_true is step.scores else self._negated(condition), number)
        else:
            self._add(name, self.build.reshape(step.other, self.lens))
        return None

    def _multiply(self, factor: float) -> str | None:
        self.scale *= factor
        if not _is_moderate(self.scale) or (self.bias is not None and factor > 1):
            return "its scale could overflow where the model's does not"
        if self.fill is not None:
            with np.errstate(over="ignore"):
                self.fill = float(np.float32(self.fill * factor))
        if self.bias is not None:
            self.bias = self.build.elementwise("mul", self.build.widen(self.bias), factor)
        return None

    def _multiply_heads(self, factors: Array, lens: tuple[int, ...]) -> str | None:
        if any(x is not None for x in (self.shares, self.bias, self.mask)):
            return "its heads have scales of their own, which do not come first"
        shares = self.build.literal(factors.astype(np.float32) / np.float32(factors.max()))
        spread = self.build.broadcast(shares, (*lens[:-2], 1, 1))
        self.shares = self.build.reshape(spread, (*self.lens[:-2], 1, 1))
        return self._multiply(float(factors.max()))

    def _add(self, name: str, term: Instruction) -> None:
        build = self.build
        if self.bias is None:
            self.bias = term if name == "add" else build("neg", term)
            return
        if self.bias_first and self.mask is not None:
            self.bias = build.elementwise("where", self.mask, self.bias, 0)
        self.bias = build(name, build.widen(self.bias), build.widen(term))
        self.bias_first = False

    def _hide(self, shown: Instruction, fill: float) -> None:
        build, shown = self.build, self.build.reshape(shown, self.lens)
        if self.mask is None:
            self.mask, self.fill, self.bias_first = shown, fill, self.bias is not None
            return
        if self.fill != fill or not (self.bias is None or self.bias_first):
            # Hidden scores will differ from each other, so the bias has to carry them.
            earlier = build.literal(np.array(self.fill, np.float32))
            self._add("add", build.elementwise("where", self.mask, 0, earlier))
            assert self.bias is not None
            self.bias, self.fill = build.elementwise("where", shown, self.bias, fill), 0.0
        self.mask = build("logical_and", self.mask, shown)

    def _negated(self, condition: Instruction) -> Instruction:
        *views, source = view_chain(condition)
        if source.name == "not":
            return replay(self.build, views, source.inputs[0])
        return self.build("not", condition)


def _refuse(dot: Instruction, reason: str) -> None:
    assert dot.module is not None
    remark = Remark(_PASS, False, f"softmax, dot is not attention: {reason}", dot.origin)
    if remark not in dot.module.remarks:  # Quantizing and compiling each run this pass.
        dot.module.remarks.append(remark)


@rule("dot")
def recognize_attention(root: Instruction, build: Builder) -> Replacement:
    """dot(softmax(scaled and masked dot(q, transpose(k))), v) -> attention(q, k, v, ...)"""
    weights, v = root.inputs
    softmax = _match_weights(weights) if weights is not v else None
    if softmax is None:
        return None
    matched = _match_scores(softmax[0], readers=2)
    if not matched or matched[0].shape.dtype is not root.shape.dtype:
        _refuse(root, "its scores are used elsewhere, or are not a dot that is scaled and masked")
        return None
    product, steps = matched
    # The most finely split batch axes let a mask stay a broadcast.
    lens = max((x.shape.lens for x in (product, *(s.instruction for s in steps))), key=len)
    scores = _Scores(build, lens)
    for step in steps:
        if (reason := scores.take(step)) is not None:
            _refuse(root, reason)
            return None
    if scores.shares is not None and not _is_normalized(product.inputs[1]):
        # In f16 a share may make a query subnormal, and large keys would magnify what it loses.
        _refuse(root, "its heads have scales of their own, and its keys are not normalized")
        return None
    q, keys, v = (build.reshape(x, lens[:-2] + x.shape.lens[-2:]) for x in (*product.inputs, v))
    if scores.shares is not None:
        q = build.convert(build.elementwise("mul", build.widen(q), scores.shares), q.shape.dtype)
    k = build.transpose(keys, [*range(len(lens) - 2), len(lens) - 1, len(lens) - 2])
    op = Attention(
        scores.scale,
        fill=scores.fill,
        floor=scores.floor,
        zero_nan_rows=softmax[1],
        bias_first=scores.bias_first,
    )
    fused = build(op, q, k, v, *(x for x in (scores.bias, scores.mask) if x is not None))
    fused.origin = origins([product, weights, root])
    build.module.remarks.append(Remark(_PASS, True, "dot, softmax, dot is attention", fused.origin))
    return build.reshape(fused, root.shape.lens)


@rule(Attention)
def absorb_operand_scale(root: Instruction, build: Builder) -> Replacement:
    """attention(view(q * c), k, ...) -> attention[scale * c](view(q), k, ...), and so for k"""
    assert isinstance(root.op, Attention)
    for position in (0, 1):
        *views, source = view_chain(root.inputs[position])
        scaled = _factor(source)
        if scaled is None or any(x.user_count > 1 for x in (*views, source)):
            continue
        if _is_moderate(scale := root.op.scale * scaled[1]):
            inputs = list(root.inputs)
            inputs[position] = replay(build, views, scaled[0])
            return build(replace(root.op, scale=scale, scale_first=True), *inputs)
    return None


@rule(Attention)
def drop_zero_bias(root: Instruction, build: Builder) -> Replacement:
    """attention(q, k, v, 0) -> attention(q, k, v)"""
    assert isinstance(root.op, Attention)
    bias, _ = root.op.bias_and_mask(root.inputs)
    has_zeros = bias is not None and number_of(bias) == 0
    return build(root.op, *root.inputs[:3], *root.inputs[4:]) if has_zeros else None


def _turned(value: Instruction) -> Instruction | None:
    """x, of a transpose of its last two axes."""
    rank = value.shape.rank
    turn = Transpose((*range(rank - 2), rank - 1, rank - 2))
    return value.inputs[0] if value.op == turn else None


@rule(Attention)
def cancel_turns_of_keys(root: Instruction, build: Builder) -> Replacement:
    """attention(q, turn(reshape(turn(k))), ...) -> attention(q, reshape(k), ...)"""
    q, k, *rest = root.inputs
    regrouped = _turned(k)
    if regrouped is None or not isinstance(regrouped.op, Reshape) or not _keeps_matrices(regrouped):
        return None
    keys = _turned(regrouped.inputs[0])
    return keys and build(root.op, q, build.reshape(keys, k.shape.lens), *rest)


@rule(Attention)
def share_repeated_heads(root: Instruction, build: Builder) -> Replacement:
    """Keys and values repeated for a group of heads -> a batch axis along which they broadcast"""
    match root.inputs[1]:
        case Instruction(Reshape(), [Instruction(MultiBroadcast()) as spread]) as k:
            batch = spread.shape.lens[:-2]
            repeats = varying_lens(spread)[:-2] != batch
            if repeats and _keeps_matrices(k) and spread.shape.rank > k.shape.rank:
                inputs = (build.reshape(x, batch + x.shape.lens[-2:]) for x in root.inputs)
                return build.reshape(build(root.op, *inputs), root.shape.lens)
    return None


def fuse_attention() -> Rewrite:
    rules = (recognize_attention, absorb_operand_scale, drop_zero_bias)
    return Rewrite(_PASS, (*SIMPLIFYING_RULES, *rules, cancel_turns_of_keys, share_repeated_heads))

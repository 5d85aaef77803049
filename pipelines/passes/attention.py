"""Recognizing attention, however an exporter spelled it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Remark
from dotfuse.dialects.ops.elementwise import Convert
from dotfuse.dialects.ops.networks import Attention
from dotfuse.dialects.ops.reductions import Reduce
from dotfuse.dialects.ops.views import MultiBroadcast, Reshape
from dotfuse.pipelines.passes.expand_composites import ATTENTION_TYPES
from dotfuse.pipelines.passes.matching import (
    either_order,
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
_HIDES = -1e4
"""A score at or below this gets no weight beside an ordinary one."""
_ABSORBS = -1e30
"""Adding an ordinary score to this, in f32, changes nothing."""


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
    return (
        isinstance(value.op, Reshape) and value.inputs[0].shape.lens[-2:] == value.shape.lens[-2:]
    )


def _factor(value: Instruction) -> tuple[Instruction, float] | None:
    """x and c, of x * c or x / (1 / c), for a positive number c."""
    if value.name in ("mul", "div"):
        for x, other in either_order(value):
            number = number_of(other)
            if number is not None and 0 < number < math.inf:
                return x, number if value.name == "mul" else 1 / number
    return None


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
    if (scaled := _factor(value)) is not None:
        return [scaled[0]]
    if value.name not in ("add", "where", "max") or value.inputs[-1] is value.inputs[-2]:
        return []
    pairs = (value.inputs[-2:], value.inputs[:-3:-1])
    highest = {"where": _HIDES, "max": _ABSORBS}.get(value.name)
    return [x for x, other in pairs if highest is None or (number_of(other) or 0) <= highest]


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


def _scale_and_bias(
    build: Builder, steps: list[_Step], lens: tuple[int, ...]
) -> tuple[float, Instruction | None] | None:
    """Brings the steps to the form scale * scores + bias, unless that would change a result."""
    scale, bias = 1.0, None
    masks = [step for step in steps if step.instruction.name in ("add", "sub", "where", "max")]
    for step in steps:
        name, wide = step.instruction.name, DType.F32
        if (scaled := _factor(step.instruction)) is not None:
            scale *= scaled[1]
            if bias is not None:
                bias = build.elementwise("mul", build.convert(bias, wide), scaled[1])
        elif name == "where":
            fill = number_of(step.other) or 0
            if fill > _ABSORBS and len(masks) > 1:
                return None  # Another mask could bring a score down to this one's level.
            hidden = build.broadcast(build.literal(np.array(min(fill, _ABSORBS), np.float32)), lens)
            shown = build.splat(0, hidden) if bias is None else build.convert(bias, wide)
            condition, if_true, _ = step.instruction.inputs
            choices = (shown, hidden) if if_true is step.scores else (hidden, shown)
            bias = build("where", build.reshape(condition, lens), *choices)
        elif step in masks:
            term = build.reshape(step.other, lens)
            if bias is not None:
                bias = build(name, build.convert(bias, wide), build.convert(term, wide))
            elif name != "max":
                bias = term if name == "add" else build("neg", term)
    return scale, bias


def _refuse(dot: Instruction, reason: str) -> None:
    assert dot.module is not None
    remark = Remark(_PASS, False, f"softmax, dot is not attention: {reason}", dot.origin)
    if remark not in dot.module.remarks:  # Quantizing and compiling each run this pass.
        dot.module.remarks.append(remark)


@rule("dot")
def recognize_attention(root: Instruction, build: Builder) -> Replacement:
    """dot(softmax(scaled and masked dot(q, transpose(k))), v) -> attention(q, k, v, bias)"""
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
    if (affine := _scale_and_bias(build, steps, lens)) is None:
        _refuse(root, "a mask that is not low enough to hide a score is combined with another")
        return None
    q, keys, v = (build.reshape(x, lens[:-2] + x.shape.lens[-2:]) for x in (*product.inputs, v))
    k = build.transpose(keys, [*range(len(lens) - 2), len(lens) - 1, len(lens) - 2])
    scale, bias = affine
    fused = build(Attention(scale, softmax[1]), q, k, v, *([] if bias is None else [bias]))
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
        if scaled is not None and all(x.user_count == 1 for x in (*views, source)):
            inputs = list(root.inputs)
            inputs[position] = replay(build, views, scaled[0])
            return build(replace(root.op, scale=root.op.scale * scaled[1]), *inputs)
    return None


@rule(Attention)
def drop_zero_bias(root: Instruction, build: Builder) -> Replacement:
    """attention(q, k, v, 0) -> attention(q, k, v)"""
    has_zeros = len(root.inputs) == 4 and number_of(root.inputs[3]) == 0
    return build(root.op, *root.inputs[:3]) if has_zeros else None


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
    rules = (recognize_attention, absorb_operand_scale, drop_zero_bias, share_repeated_heads)
    return Rewrite(_PASS, (*SIMPLIFYING_RULES, *rules))

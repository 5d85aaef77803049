"""Losses. Their sums are kept in f32, so the mean of many f16 terms stays finite."""

from __future__ import annotations

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.onnx.node import Node, Tensor, one_of
from dotfuse.dialects.onnx.ops.activations import log_softmax
from dotfuse.dialects.onnx.ops.indexing import gather_elements
from dotfuse.dialects.onnx.registry import converter


@converter("NegativeLogLikelihoodLoss", widen=True)
def negative_log_likelihood(
    node: Node,
    x: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    one_of("reduction", reduction, "none", "sum", "mean")
    ignored = node.full((), False, DType.BOOL)
    if ignore_index is not None:
        ignored = node.equal(node.convert(labels, DType.I64), ignore_index)
        labels = node.where(ignored, 0, labels)
    picked = node.squeeze(gather_elements(node, x, node.unsqueeze(labels, 1), axis=1), 1)
    shares = node.take(weights, 0, labels) if weights else node.splat(1, picked)
    losses = node.where(ignored, 0, node.mul(node("neg", picked), shares))
    if reduction == "none":
        return losses
    total, count = (
        node.reduce("sum", terms, range(labels.shape.rank), keep=False)
        for terms in (losses, node.where(ignored, 0, shares))
    )
    return node.div(total, count) if reduction == "mean" else total


@converter("SoftmaxCrossEntropyLoss", widen=True)
def softmax_cross_entropy(
    node: Node,
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor]:
    logs = log_softmax(node, scores, axis=1)
    loss = negative_log_likelihood(
        node, logs, labels, weights, ignore_index=ignore_index, reduction=reduction
    )
    return loss, logs

"""Recognizing attention, and merging the dots before it."""

import numpy as np
import pytest

from dotfuse import DType
from dotfuse.dialects.generate import generate_inputs
from tests.kernels.masks import MASKS, Masked
from tests.passes.networks import MASK, Network, transformer
from tests.passes.support import fused, mlir_ops, operators, optimized, roots
from tests.support import Cases

LOWEST = DType.F32.limits[0]


class Spelling(Network):
    """Attention of 2 batches and 3 heads, whose scores and weights pass through two functions."""

    def __init__(self, dtype="f32"):
        super().__init__(dtype)
        self.q, self.k, self.v = (self.input(2, 3, n, d) for n, d in ((4, 8), (5, 8), (5, 6)))
        self.bias, self.keep = self.input(2, 1, 1, 5), self.input(4, 5, dtype="bool")

    def attend(self, scores=lambda net, s: s, weights=lambda net, p: p):
        self.scores = scores(self, self("dot", self.q, self.swapped(self.k)))
        self.weights = weights(self, self("softmax", self.scores, axis=-1))
        return self("dot", self.weights, self.v)

    def swapped(self, x):
        rank = x.shape.rank
        return self.transpose(x, [*range(rank - 2), rank - 1, rank - 2])

    def do(self, op, *inputs):
        return self.elementwise(op, *inputs)


KEEP = {"x4": np.tri(4, 5, -1, dtype=bool)}  # The first row is wholly masked.

SCORES = {
    "bare": lambda n, s: s,
    "divided": lambda n, s: n.do("div", s, 3),
    "scaled and biased": lambda n, s: n.do("add", n.bias, n.do("mul", 0.3, s)),
    "biased and scaled": lambda n, s: n.do("mul", n.do("add", s, n.bias), 0.3),
    "subtracted": lambda n, s: n.do("sub", s, n.bias),
    "kept": lambda n, s: n.do("where", n.keep, s, LOWEST),
    "filled": lambda n, s: n.do("where", n("not", n.keep), -1e4, s),
    "infinite": lambda n, s: n.do("where", n.keep, n.do("add", s, n.bias), -np.inf),
    "two masks": lambda n, s: n.do("add", n.do("where", n.keep, s, LOWEST), n.bias),
    "a mild fill": lambda n, s: n.do("mul", n.do("where", n.keep, s, -3), 0.5),
    "two fills": lambda n, s: n.do(
        "where", n.do("less", n.bias, 0), n.do("where", n.keep, s, -2), -1
    ),
    "clamped": lambda n, s: n.do("max", n.do("add", s, n.bias), LOWEST),
}


@pytest.mark.parametrize("name", SCORES)
def test_scales_and_masks(name):
    net = Spelling()
    found = roots(fused(net.finish(net.attend(SCORES[name])), inputs=KEEP))
    assert found[-1] == "attention" and set(found[:-1]) <= {"pointwise"}


def by_head(net, scores, factors=(0.2, 3, 1)):
    return net.do(
        "mul", scores, net.literal(np.array(factors, scores.shape.dtype.numpy)[:, None, None])
    )


def in_windows(net, scores):
    windows = net.reshape(net.do("add", by_head(net, scores), net.bias), [1, 2, 3, 4, 5])
    return net.reshape(net.do("add", windows, net.bias), [2, 3, 4, 5])


NORMS = {
    "clipped": lambda n, x, total: n.do("div", x, n.do("max", n("sqrt", total), 1e-12)),
    "by its reciprocal": lambda n, x, total: n.do("mul", n("rsqrt", n.do("add", total, 1e-6)), x),
    "guarded": lambda n, x, total: n.do(
        "where", n.do("equal", total, 0), 0, n.do("div", x, n("sqrt", total))
    ),
}


@pytest.mark.parametrize("scores", [by_head, in_windows])
@pytest.mark.parametrize("norm", NORMS)
def test_cosine_attention_has_a_scale_for_each_head(norm, scores):
    net = Spelling()
    net.k = NORMS[norm](net, net.k, net("reduce_sum", net("mul", net.k, net.k), axes=[3]))
    assert roots(fused(net.finish(net.attend(scores))))[-1] == "attention"


def test_scales_of_heads_do_not_cost_tiny_queries_their_bits():
    net, random = Spelling("f16"), np.random.default_rng(0)
    inputs = {
        "x0": np.float16(random.normal(size=(2, 3, 4, 8)) * 1e-4),
        "x1": np.float16(random.normal(size=(2, 3, 5, 8)) * 1e4),
    }
    program = net.finish(net.attend(lambda n, s: by_head(n, s, (16, 0.125, 0.125))))
    remarks = fused(program, inputs=inputs, tolerance=2e-3).get_main_module().remarks
    assert "its keys are not normalized" in remarks[0].message


@pytest.mark.parametrize("case", MASKS)
def test_a_mask_keeps_its_meaning_in_one_attention(case):
    case(Masked(cases := Cases(), "f32", 7))
    assert roots(fused(cases.program, inputs=cases.inputs))[-1] == "attention"


def test_a_where_mask_is_read_as_it_is():
    net = Spelling()
    assert roots(fused(net.finish(net.attend(SCORES["filled"])), inputs=KEEP)) == ["attention"]


def test_without_a_fill_a_fourth_input_is_added_even_if_it_is_bool():
    net = Spelling()
    keep = net.broadcast(net.keep, (2, 3, 4, 5))
    spelled = net.attend(lambda n, s: n("add", s, n.convert(keep, DType.F32)))
    program = net.finish(net("attention", net.q, net.k, net.v, keep), spelled)
    np.testing.assert_allclose(*program.eval(generate_inputs(program)), rtol=1e-6)


def test_a_bias_of_zeros_is_dropped():
    net = Spelling()
    zeros = net.broadcast(net.literal(np.float32(0)), [2, 3, 4, 5])
    (op,) = mlir_ops(fused(net.finish(net("attention", net.q, net.k, net.v, zeros))))
    (attention,) = (x for x in op.modules[0] if x.name == "attention")
    assert len(attention.inputs) == 3


def test_a_scale_on_the_operands():
    net = Spelling()
    net.q, net.k = net.do("mul", net.q, 0.5), net.do("div", net.k, 4)
    (op,) = mlir_ops(fused(net.finish(net.attend())))
    assert op.op.op.scale == 0.125


def test_a_scale_that_kept_f16_scores_finite_still_does():
    net = Spelling("f16")
    net.q = net.do("mul", net.q, 1 / 64)
    large = {
        "x0": np.full((2, 3, 4, 8), 200, np.float16),
        "x1": np.full((2, 3, 5, 8), 200, np.float16),
    }
    assert roots(fused(net.finish(net.attend()), inputs=large, tolerance=2e-3)) == ["attention"]


def test_a_guard_against_nan():
    net = Spelling()
    result = net.attend(SCORES["infinite"], lambda n, p: n.do("where", n("isnan", p), 0, p))
    assert mlir_ops(fused(net.finish(result), inputs=KEEP))[-1].op.op.zero_nan_rows


def test_f16_with_a_softmax_in_f32():
    net = Spelling("f16")
    result = net.attend(lambda n, s: n.widen(s), lambda n, p: n.convert(p, DType.F16))
    assert roots(fused(net.finish(result), tolerance=2e-3)) == ["attention"]


def test_heads_merged_into_the_batch_keep_the_mask_small():
    net = Spelling()
    net.q, net.k, net.v = (net.reshape(x, (6, *x.shape.lens[2:])) for x in (net.q, net.k, net.v))
    result = net.attend(
        lambda n, s: n.reshape(n.do("add", n.reshape(s, (2, 3, 4, 5)), n.bias), (6, 4, 5))
    )
    (op,) = mlir_ops(fused(net.finish(result)))
    assert min(x.shape.elements for x in op.inputs) == 10


@pytest.mark.parametrize("turned_in_one_batch", [False, True])
def test_grouped_heads_are_not_copied(turned_in_one_batch):
    net = Spelling()
    net.q = net.input(2, 6, 4, 8)
    net.k, net.v = (
        net.reshape(net.broadcast(net.reshape(x, (2, 3, 1, 5, d)), (2, 3, 2, 5, d)), (2, 6, 5, d))
        for x, d in ((net.k, 8), (net.v, 6))
    )
    if turned_in_one_batch:
        turned = net.transpose(net.reshape(net.k, (12, 5, 8)), (0, 2, 1))
        net.k = net.transpose(net.reshape(turned, (2, 6, 8, 5)), (0, 1, 3, 2))
    assert roots(fused(net.finish(net.attend(SCORES["scaled and biased"])))) == ["attention"]


@pytest.mark.parametrize(
    "scores",
    [
        lambda n, s: n("tanh", s),
        lambda n, s: n.do("mul", s, -1),
        lambda n, s: n.do("mul", s, n.bias),
        lambda n, s: n.do("sub", n.bias, s),
        lambda n, s: n.do("where", n.keep, s, np.nan),
        lambda n, s: n.do("mul", n.do("add", s, n.bias), 2),
        lambda n, s: n.do("add", n.do("max", s, -1), n.bias),
    ],
)
def test_other_scores_are_left_alone(scores):
    net = Spelling()
    program = fused(net.finish(net.attend(scores)), inputs=KEEP)
    assert "attention" not in roots(program)
    assert "is not attention: " in program.get_main_module().remarks[0].message


@pytest.mark.parametrize("returned", ["scores", "weights"])
def test_a_value_that_is_used_elsewhere_prevents_it(returned):
    net = Spelling()
    result = net.attend()
    assert "attention" not in roots(fused(net.finish(result, getattr(net, returned))))


def test_f64_is_expanded():
    net = Spelling("f64")
    assert roots(fused(net.finish(net("attention", net.q, net.k, net.v)))).count("dot") == 2


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_a_transformer_layer_is_seven_mlir_ops_and_the_mask_is_computed_once(dtype):
    tolerance = 1e-2 if dtype == "f16" else 1e-4
    found = roots(fused(transformer(2, dtype), inputs=MASK, tolerance=tolerance))
    found.remove("pointwise")
    layer = ["dot", "attention", "dot", "reduce_mean", "dot", "dot", "reduce_mean"]
    assert found == ["reduce_mean", *layer, *layer]


def test_a_batch_of_rows_by_one_matrix_is_one_flat_dot():
    net = Network()
    program = optimized(net.finish(net.linear(net.input(2, 3, 8), 5)))
    assert [x.shape.lens for x in program.get_main_module() if x.name == "dot"] == [(6, 5)]


def test_dots_with_epilogues_of_their_own_are_not_merged():
    net = Network()
    x = net.input(4, 8)
    gated = net("mul", net("sigmoid", net.linear(x, 8)), net.linear(x, 8))
    assert operators(optimized(net.finish(gated)))["dot"] == 2

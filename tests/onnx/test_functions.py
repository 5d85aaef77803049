"""Each operator that ONNX defines by a function body, in each type, against its formula in f64.

A body may cancel, overflow or be ill typed where the formula is not, so the inputs are extreme.
"""

import itertools
import math
from fractions import Fraction

import numpy as np
import onnx
import onnx.parser
import pytest

from dotfuse import DType
from dotfuse.dialects.onnx import supported_operators
from dotfuse.dialects.onnx.registry import find_schema
from dotfuse.dialects.onnx.tensors import type_code
from tests.onnx.conformance import Case, assert_all_pass
from tests.onnx.support import Fixed, single_node

FLOATS = [DType.F16, DType.BF16, DType.F32, DType.F64]
INTEGERS = [DType.of(f"{sign}{bits}") for sign in "iu" for bits in (8, 16, 32, 64)]
# Two last places of a narrow type, which is rounded once; some tens of them in the others.
TOLERANCE = {DType.F16: 2e-3, DType.BF16: 1.6e-2, DType.F32: 4e-6, DType.F64: 1e-13}
SWEEPS = {}


def sweep(op, types, opset=21, domain=""):
    """The function yields a node's inputs, its attributes, its true outputs, and the size of the
    terms that they sum: 0 if each element must be right by itself."""

    def register(function):
        SWEEPS[op] = (function, types, opset, domain)
        return function

    return register


def normal(dtype, *lens, mean=0, spread=1):
    values = np.random.default_rng(lens).standard_normal(lens) * spread + mean
    return values.astype(dtype.numpy)


def wide(*arrays):
    return [x.astype(np.float64) for x in arrays]


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def log_softmax(x, axis):
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.logaddexp.reduce(shifted, axis, keepdims=True)


@sweep("AffineGrid", FLOATS)
def affine_grids(dtype):
    for batch, lens, aligned in ((1, (3, 2100), 0), (2, (300, 2), 1), (1, (2, 1, 5), 0)):
        theta = normal(dtype, batch, len(lens), len(lens) + 1)
        axes = [np.linspace(-1, 1, n) * (1 if aligned else 1 - 1 / n) for n in lens]
        points = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(lens)], -1)
        grid = np.einsum("bij,...j->b...i", *wide(theta), points)
        yield [theta, Fixed([batch, 1, *lens])], {"align_corners": aligned}, [grid], 0.25


def windows(terms, dtype, **attributes):
    for length, periodic in ((4, 1), (2001, 0)):
        angles = 2 * np.pi * np.arange(length) / (length - 1 + periodic)
        window = sum(term * np.cos(n * angles) for n, term in enumerate(terms))
        attributes |= {"periodic": periodic, "output_datatype": type_code(dtype)}
        truth = window if dtype.is_float else np.trunc(window.round(14))
        yield [Fixed(length)], attributes, [truth], 1e-2 if dtype is DType.F64 else 1e-9


for _op, _terms in {
    "BlackmanWindow": (0.42, -0.5, 0.08),
    "HammingWindow": (25 / 46, -21 / 46),
    "HannWindow": (0.5, -0.5),
}.items():
    sweep(_op, FLOATS + INTEGERS)(lambda dtype, terms=_terms: windows(terms, dtype))


@sweep("CausalConvWithState", FLOATS[:3], 27)
def causal_convolutions(dtype):
    inputs = [normal(dtype, *lens, spread=30) for lens in ((1, 2, 9), (2, 1, 3), (2,), (1, 2, 2))]
    x, weights, bias, past = wide(*inputs)
    whole = np.concatenate([past, x], 2)
    sums = sum(whole[..., i : i + 9] * weights[..., i] for i in range(3)) + bias[:, None]
    yield inputs, {}, [sums, whole[..., -2:]], 300
    yield inputs, {"activation": "silu"}, [sums * sigmoid(sums), whole[..., -2:]], 300


@sweep("CenterCropPad", [*FLOATS, *INTEGERS, DType.BOOL])
def crops_and_pads(dtype):
    x = np.resize(np.array([*dtype.limits, 1], dtype.numpy), (5, 2))
    truth = np.zeros((2, 5), x.dtype)
    truth[:, 1:3] = x[1:3]
    yield [x, Fixed([2, 5], np.int32)], {}, [truth], 0
    yield [x, Fixed([2])], {"axes": [-2]}, [x[1:3]], 0


def gated(dtype):
    gate = np.array([-20, -12, -3, -1e-4, 0, 1e-4, 3, 6e4]).astype(dtype.numpy)
    return gate, np.array([6e4, 6e4, 5, 6e4, 1, 6e4, -2, 1e-3]).astype(dtype.numpy)


@sweep("GeGLU", FLOATS, 29)
def gelu_gates(dtype):
    a, b = wide(*gated(dtype))
    yield gated(dtype), {}, [a * np.vectorize(math.erfc)(-a / math.sqrt(2)) / 2 * b], 1
    curve = sigmoid(math.sqrt(8 / math.pi) * (a + 0.044715 * a**3))
    yield gated(dtype), {"approximate": "tanh"}, [a * curve * b], 1e-3


@sweep("SwiGLU", FLOATS, 28)
def swish_gates(dtype):
    a, b = wide(*gated(dtype))
    yield gated(dtype), {}, [a * sigmoid(a) * b], 0
    yield gated(dtype), {"alpha": 0.5}, [a * sigmoid(a / 2) * b], 0


@sweep("GroupedMatMul", FLOATS, 29)
def grouped_products(dtype):
    x, weights, bias = (normal(dtype, *n, spread=30) for n in ((3, 16), (4, 16, 5), (4, 5)))
    groups = np.int32([[0, 3], [2, 2], [1, 0]])
    products = np.einsum("mk,mskn->msn", *wide(x, weights[groups]))
    yield [x, weights, groups, bias], {}, [products + wide(bias)[0][groups]], 1000
    yield [x, weights.swapaxes(1, 2), groups.astype(np.int64)], {"transB": 1}, [products], 1000


@sweep("LinearAttention", FLOATS[:3], 27)
def linear_attentions(dtype):
    q, k, v = (normal(dtype, 1, 3, 4, mean=i, spread=s) for i, s in enumerate((300, 0.5, 20)))
    past, beta = normal(dtype, 1, 1, 4, 4), normal(dtype, 1, 3, 1, spread=0.3)
    decay = np.array([[[-0.5], [-6e4], [0]]]).astype(dtype.numpy)
    state, outputs = wide(past)[0][0, 0], []
    for query, key, value, fade, rate in zip(
        *(x[0] for x in wide(q, k, v, decay, beta)), strict=True
    ):
        state = state * np.exp(fade)
        state = state + np.outer(key, rate * (value - key @ state))
        outputs.append(query @ state / 2)
    heads = {"q_num_heads": 1, "kv_num_heads": 1}
    yield [q, k, v, past, decay, beta], heads, [np.array([outputs]), state[None, None]], 1


@sweep("FlexAttention", FLOATS, 26, "ai.onnx.preview")
def flexible_attentions(dtype):
    """The scores are near 500, where a narrow type is too coarse for them."""
    q, k, v = (
        normal(dtype, 1, 2, 3, 3, mean=17, spread=0.05),
        *(normal(dtype, 1, 1, 5, n, mean=mean, spread=0.1) for n, mean in ((3, 17), (2, 0))),
    )
    products, size = np.matmul(*wide(q, k.swapaxes(2, 3))), 0.02 if dtype.size < 4 else 2
    halve = onnx.parser.parse_graph("g (s) => (t) { h = Add (s, s)  t = Neg (h) }")
    for attributes, scores in (
        ({}, products / math.sqrt(3)),
        ({"scale": -0.5}, products / -2),
        ({"scale": 0.25, "score_mod": halve}, products / -2),
    ):
        yield [q, k, v], attributes, [np.exp(log_softmax(scores, 3)) @ wide(v)[0]], size


@sweep("LogCumSumExp", FLOATS, 29)
def running_log_sums(dtype):
    rows = [[-np.inf, -6e4, -6e4, 0, 6e4], [0, -20, -20, np.inf, 1], [3e4, 3e4, 2, np.nan, 1]]
    x = np.array(rows).astype(dtype.numpy)
    with np.errstate(invalid="ignore"):
        yield [x], {"axis": -1}, [np.logaddexp.accumulate(*wide(x), 1)], 0


@sweep("MeanVarianceNormalization", FLOATS, 13)
def normalizations(dtype):
    huge = {DType.F16: 1e4, DType.F64: 1e200}.get(dtype, 1e30)
    for mean, spread, axes in ((3e4, 300 if dtype.size < 4 else 2, None), (0, huge, [-1])):
        x = normal(dtype, 2, 3, 4, 50, mean=mean, spread=spread)
        over = tuple(axes or (0, 2, 3))
        centred = (wide(x)[0] - mean) / spread
        centred -= centred.mean(over, keepdims=True)
        truth = centred / (centred.std(over, keepdims=True) + 1e-9 / spread)
        yield [x], {"axes": axes}, [truth], 0.25
    yield [np.full((1, 1, 2, 3), 0.1, dtype.numpy)], {}, [np.zeros((1, 1, 2, 3))], 0


def losses(dtype, logs_of):
    """The sum of the terms is beyond f16, and their mean is not."""
    x, weights = normal(dtype, 3000, 3, 2, mean=-20, spread=30), normal(dtype, 3, mean=40)
    labels = np.arange(6000).reshape(3000, 2) % 3
    logs = logs_of(*wide(x))
    terms = -np.take_along_axis(logs, labels[:, None], 1)[:, 0]
    shares = wide(weights)[0][labels] * (labels != 1)
    ignoring = [x, np.where(labels == 1, -100, labels).astype(np.int32), weights]
    yield [x, labels], {}, [terms.mean(), logs], 0
    yield ignoring, {"ignore_index": -100}, [(terms * shares).sum() / shares.sum()], 0
    yield ignoring, {"ignore_index": -100, "reduction": "none"}, [terms * shares], 0
    yield [x[:9], labels[:9]], {"reduction": "sum"}, [terms[:9].sum()], 0


@sweep("NegativeLogLikelihoodLoss", FLOATS, 22)
def likelihoods(dtype):
    return ((x, a, truths[:1], size) for x, a, truths, size in losses(dtype, lambda x: x))


@sweep("SoftmaxCrossEntropyLoss", FLOATS, 13)
def cross_entropies(dtype):
    return ((*case[:3], 1e-6) for case in losses(dtype, lambda x: log_softmax(x, 1)))


def packings(dtype):
    """Codes, the words that hold them, and how. A group of base 3 takes nearly all of an i64."""
    for radix, group, attributes in ((32, 1, {"bits": 5}), (3, 39, {"radix": 3, "group_size": 39})):
        codes = [radix - 1 - i // 50 for i in range(83)]
        width, bits = (radix**group - 1).bit_length(), 8 * dtype.size
        whole = sum(x * radix ** (i % group) << i // group * width for i, x in enumerate(codes))
        starts = range(0, -(-len(codes) // group) * width, bits)
        words = np.array([(whole >> start) % 2**bits for start in starts], dtype.numpy)
        yield np.uint8(codes), words, attributes


@sweep("Pack", [DType.U8, DType.U32], 29)
def packs(dtype):
    for codes, words, attributes in packings(dtype):
        yield [codes], attributes | {"output_type": type_code(dtype)}, [words], 0


@sweep("Unpack", [DType.U8, DType.U32], 29)
def unpacks(dtype):
    for codes, words, attributes in packings(dtype):
        yield [words, Fixed(len(codes))], attributes, [codes], 0


@sweep("Shrink", [DType.F16, DType.F32, DType.F64, *INTEGERS])
def shrinks(dtype):
    """An integer that leaves its type wraps, as in onnxruntime."""
    lowest, highest = dtype.limits
    numbers = [lowest, lowest + 1, -20, -3, -2, -1, 0, 1, 2, 3, 20, highest - 1, highest]
    numbers += [0.1, 0.0999] * dtype.is_float
    x = np.array([n for n in numbers if n >= lowest], dtype.numpy)
    for lambd, bias in ((2.5, 0.5), (2, 7.25), (0.09997, -1), (-1.5, -0.5), (1e5, 0)):
        edge, by = (Fraction(float(np.float32(n))) for n in (lambd, bias))
        exact = [
            n + by if n < -edge else n - by if n > edge else 0 for n in map(Fraction, x.tolist())
        ]
        if dtype.is_float:
            truth = np.array(exact, np.float64)
        else:
            truth = np.array([int(n) % 2**64 for n in exact], np.uint64).astype(dtype.numpy)
        yield [x], {"lambd": float(lambd), "bias": float(bias)}, [truth], 0


def cases_of(op, wanted=tuple(DType)):
    function, types, opset, domain = SWEEPS[op]
    if onnx.defs.onnx_opset_version() < opset:
        return
    for dtype in (dtype for dtype in types if dtype in wanted):
        for number, (inputs, attributes, truths, size) in enumerate(function(dtype)):
            node = single_node(
                op, *inputs, opset=opset, domain=domain, outputs=len(truths), **attributes
            )
            rounded = [x.astype(dtype.numpy) if x.dtype == np.float64 else x for x in truths]
            rtol = TOLERANCE.get(dtype, 0)
            atol = max(rtol * size, {DType.F16: 6e-8}.get(dtype, 0))
            yield Case(
                f"{op} in {dtype}, case {number}", *node, list(map(np.asarray, rounded)), rtol, atol
            )


def test_every_operator_that_is_expanded_is_swept_in_every_type():
    assert {row.name for row in supported_operators() if "function body" in row.note} <= set(SWEEPS)
    for op, (_, types, opset, domain) in SWEEPS.items():
        if schema := find_schema(domain, op, opset):
            allowed = max((found.allowed_type_strs for found in schema.type_constraints), key=len)
            assert len(types) == sum("string" not in x and "complex" not in x for x in allowed), op


@pytest.mark.parametrize("op", SWEEPS)
def test_on_the_reference(op):
    if not (cases := list(cases_of(op))):
        pytest.skip("onnx is older than the operator")
    assert_all_pass(cases, "ref")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS], ids=str)
def test_compiled(dtype, target):
    assert_all_pass([*itertools.chain(*(cases_of(op, [dtype]) for op in SWEEPS))], target)

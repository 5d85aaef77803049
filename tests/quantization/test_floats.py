"""f16 and bf16: what is narrowed, and what stays in f32."""

import numpy as np
import pytest

from dotfuse import DType, InputError
from dotfuse.pipelines.quantization import Precision, quantize, quantize_bf16, quantize_fp16
from tests.passes.graphs import random_program
from tests.passes.networks import MASK, Network, residual_network, transformer
from tests.passes.support import GPU, assert_same_values, fused, roots, stored_types


def lowered(program, inputs=None, tolerance=1e-2, **options):
    """A copy in f16, once it is seen to give nearly the same values of the same types."""
    copied = program.copy()
    quantize_fp16(copied, **options)
    assert_same_values(copied, program, inputs, tolerance)
    return copied


def types_of(program, name):
    return [x.shape.dtype for x in program.get_main_module() if x.name == name]


@pytest.mark.parametrize(
    ("lower", "dtype", "tolerance"),
    [(quantize_fp16, DType.F16, 1e-2), (quantize_bf16, DType.BF16, 5e-2)],
)
@pytest.mark.parametrize("network", [transformer, residual_network])
def test_tensors_between_mlir_ops_are_narrow_and_cost_no_dispatch(network, lower, dtype, tolerance):
    program, inputs = network(), MASK if network is transformer else None
    lower(program)
    assert_same_values(program, network(), inputs, tolerance)
    result = fused(program, GPU, inputs=inputs, tolerance=tolerance)
    assert stored_types(result) == {dtype}
    assert roots(result) == roots(fused(network(), GPU, inputs=inputs))


def test_only_an_input_to_a_root_needs_a_dispatch_to_convert_it():
    net = Network()
    x, y = net.input(4, 8), net.input(4, 8)
    total = net("add", net.linear(x, 8), y)
    program = lowered(net.finish(net("mul", net("softmax", total), y)))
    assert roots(fused(program, tolerance=1e-2)) == ["pointwise", "dot", "reduce_max"]


def spelled_layer_norm(net, x):
    centred = net.elementwise("sub", x, net("reduce_mean", x, axes=[1]))
    variance = net("reduce_mean", net.elementwise("pow", centred, 2), axes=[1])
    return net.elementwise("div", centred, net("sqrt", net.elementwise("add", variance, 1e-12)))


def rms_norm(net, x):
    return net.elementwise("mul", x, net("rsqrt", net("reduce_mean", net("mul", x, x), axes=[1])))


def scaled_sum(net, x):
    return net.elementwise("div", net("reduce_sum", net("abs", x), axes=[1]), 100)


def tiny_epsilon(net, x):
    return net.elementwise("div", x, net.elementwise("add", net("abs", x), 1e-12))


def huge_factor(net, x):
    return net.elementwise("div", net.elementwise("mul", x, 1e6), 1e7)


@pytest.mark.parametrize(
    "compute", [spelled_layer_norm, rms_norm, scaled_sum, tiny_epsilon, huge_factor]
)
def test_what_would_overflow_or_vanish_stays_in_f32(compute):
    net = Network()
    x = np.linspace(-9000, 9000, 34, dtype=np.float32)[:-1].reshape(1, 33).round(-3)
    lowered(net.finish(compute(net, net("neg", net.input(1, 33)))), {"x0": x})


@pytest.mark.parametrize("lower", [quantize_fp16, quantize_bf16])
def test_a_wholly_masked_row_stays_finite(lower):
    program = transformer()
    lower(program)
    (result,) = program.eval({"x0": np.zeros((2, 6), np.int64), "x1": np.zeros((2, 6), bool)})
    assert np.isfinite(result).all()


def test_positions_are_not_rounded():
    net = Network()
    angle = net.elementwise("mul", net.convert(net.input(4, dtype="i64"), DType.F32), 1.001)
    lowered(net.finish(net("sin", angle)), {"x0": np.array([5, 3001, 40_001, 70_001])}, 1e-3)


def test_constants_fold_at_full_precision_first():
    net = Network()
    large = net.weights(4, mean=1000)
    ratio = net("div", net("mul", large, large), net.elementwise("mul", large, 1000))
    program = lowered(net.finish(net("mul", net.input(4), ratio)))
    assert types_of(program, "mul") == [DType.F16]


def two_dots():
    net = Network()
    net.origin = ("/first/MatMul",)
    x = net.linear(net.input(4, 8), 8, bias=False)
    net.origin = ("/second/MatMul",)
    return net.finish(net("gelu", net.linear(x, 8, bias=False)))


@pytest.mark.parametrize(
    ("pattern", "dots", "erf"),
    [
        ("/first/*", [DType.F32, DType.F16], DType.F16),
        ("dot", [DType.F32, DType.F32], DType.F16),
        ("gelu", [DType.F16, DType.F16], DType.F32),
    ],
)
def test_keep_float_names_nodes_or_operators(pattern, dots, erf):
    program = lowered(two_dots(), keep_float=pattern)
    assert (types_of(program, "dot"), types_of(program, "erf")) == (dots, [erf])


def test_a_pattern_that_matches_nothing_is_an_error():
    with pytest.raises(InputError, match=r"'first' matches no node.*'\*first\*'"):
        quantize_fp16(two_dots(), keep_float=["first"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fp16": True, "bf16": True}, "--fp16 and --bf16 exclude each other"),
        ({"int8": True, "int4_weights": True}, "--int8 and --int4-weights exclude"),
        ({"int8": True, "percentile": 0.99}, "--percentile is 0.99"),
        ({"fp16": True, "max_error": float("nan")}, "--max-error is nan"),
        ({"max_error": 0.1}, "--max-error needs a precision"),
    ],
)
def test_options_that_make_no_sense(options, message):
    with pytest.raises(InputError, match=message):
        Precision(**options)


def test_no_options_change_nothing():
    program = two_dots()
    assert not str(quantize(program, Precision())) and program == two_dots()


def test_random_programs():
    for seed in range(60):
        fused(lowered(random_program(seed), tolerance=3e-2), GPU, tolerance=3e-2)

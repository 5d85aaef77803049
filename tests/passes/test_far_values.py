"""Rewrites on the values for which their identities nearly fail: NaN, infinities, -0, extremes."""

import numpy as np
import pytest

import dotfuse as df
from dotfuse.pipelines.passes import PASSES
from dotfuse.pipelines.pipeline import fusion_passes, optimization_passes
from dotfuse.pipelines.quantization.epilogues import shorten_epilogues
from tests.passes.networks import Network
from tests.passes.support import GPU, operators, optimized
from tests.support import Cases

NAN, INF = np.nan, np.inf


def f32(*values):
    return np.array(values, np.float32)


def result(program, *inputs, passes=None):
    """The only output after the passes, by default all of those for a GPU."""
    program.apply(passes or [*optimization_passes(GPU), *fusion_passes(GPU)])
    shapes = program.get_parameter_shapes().items()
    arrays = {
        name: np.reshape(x, shape.lens).astype(shape.dtype.numpy)
        for (name, shape), x in zip(shapes, inputs, strict=True)
    }
    (found,) = program.eval(arrays)
    return found.ravel()


def assert_gives(got, want, tolerance=1e-6):
    np.testing.assert_allclose(got.astype(np.float64), want, rtol=tolerance)


def dequantized(net, stored, scale):
    return net.elementwise("dequantizelinear", stored, net.literal(np.float32(scale)))


def quantized(net, x, scale):
    constants = map(net.literal, (np.float32(scale), np.int8(0)))
    return net.elementwise("quantizelinear", x, *constants)


@pytest.mark.parametrize(
    ("name", "zero", "want"),
    [("add", 0.0, INF), ("add", -0.0, -INF), ("sub", 0.0, -INF), ("sub", -0.0, INF)],
)
def test_only_one_zero_is_neutral(name, zero, want):
    net = Network()
    program = net.finish(net("recip", net.elementwise(name, net.input(1), zero)))
    assert (name in operators(optimized(program))) == (want > 0)
    assert_gives(result(program, -0.0), [want])


def test_a_quotient_with_a_constant_zero(target):
    cases = Cases()
    for length in (5, 8):  # Scalars and vectors.
        x = cases.given(np.resize(f32(NAN, INF, 0, 1, -2), length))
        cases.add("x / 0", cases.build.elementwise("div", x, 0))
        cases.add("0 / x", cases.build.elementwise("div", 0, x))
    cases.check(target)


def test_a_dot_still_loses_a_bias_of_zeros():
    net = Network()
    biased = net.elementwise("add", net.linear(net.input(2, 3), 4, bias=False), 0)
    assert "add" not in operators(optimized(net.finish(biased)))


@pytest.mark.parametrize(
    ("weights", "bias", "factor", "x", "want"),
    [
        ((1e-30, 1), 0, 1e-30, (INF, 0), INF),
        ((1e-30, 1), 0, 1e-30, (1e38, 0), 1e-22),
        ((1, 2), -(2.0**100), 2.0**40, (2.0**100, 0), 0),
        ((1, 2), -(2.0**120), 2.0**10, (2.0**120, 0), 0),
    ],
)
def test_a_factor_that_would_push_a_convolution_out_of_range(weights, bias, factor, x, want):
    net = Network()
    y = net("convolution", net.input(1, 2, 1, 1), net.literal(f32(*weights).reshape(1, 2, 1, 1)))
    program = net.finish(net.elementwise("mul", net.elementwise("add", y, bias), factor))
    assert_gives(result(program, x), [want])


@pytest.mark.parametrize(("taps", "stride"), [(3, 2), (7, 2), (4, 2), (4, 3)])
def test_a_thin_convolution_reads_no_pixel_outside_its_window(taps, stride):
    net = Network()
    weights = net.literal(np.ones((1, 1, 1, taps), np.float32))
    y = net("convolution", net.input(1, 1, 1, taps + stride), weights, stride=[1, stride])
    assert_gives(result(net.finish(y), [1] * taps + [NAN] * stride), [taps, NAN])


def test_nan_wins_a_max_pooling_before_it_is_quantized():
    net = Network()
    pooled = net("pooling", net.input(1, 1, 1, 4), mode="max", lengths=[1, 2], stride=[1, 2])
    assert_gives(result(net.finish(quantized(net, pooled, 1)), [NAN, 5, 1, 2]), [-128, 2])


def test_a_max_pooling_of_finite_values_is_still_done_in_integers():
    net = Network()
    x = net("relu", dequantized(net, net.input(1, 1, 1, 4, dtype="i32"), 0.5))
    pooled = net("pooling", x, mode="max", lengths=[1, 2], stride=[1, 2])
    main = optimized(net.finish(quantized(net, pooled, 1))).get_main_module()
    assert [x.shape.dtype for x in main if x.name == "pooling"] == [df.DType.I8]


@pytest.mark.parametrize(
    ("scales", "a", "b", "want"),
    [
        ((1e20, 1e20), (0, 1), (1, 0), 0),
        ((1e-21, 1e-21), (127, 127), (127, 127), 2 * 127e-21**2),
        ((INF, 1), (1, 1), (2, -1), NAN),
    ],
)
def test_the_scales_of_an_integer_product(scales, a, b, want):
    net = Network("i8")
    operands = map(dequantized, (net, net), (net.input(1, 2), net.input(2, 1)), scales)
    assert_gives(result(net.finish(net("dot", *operands)), a, b), [want])


def test_a_wide_zero_point_is_subtracted_exactly():
    net = Network("i32")
    constants = map(net.literal, (np.float32(1), np.int32(2**30)))
    program = net.finish(net.elementwise("dequantizelinear", net.input(1), *constants))
    assert_gives(result(program, 2**30 + 1, passes=[PASSES["rewrite_quantization"]()]), [1])


def test_a_quantization_step_with_no_reciprocal():
    net = Network()
    program = net.finish(quantized(net, net.input(2), 2.0**-140))
    assert_gives(result(program, [0, 2.0**-138], passes=[shorten_epilogues()]), [0, 4])


def test_terms_that_cancel_are_not_scaled_apart():
    net = Network("i8")
    total = net.elementwise("add", dequantized(net, net.input(1), 2.0**100), -(2.0**100))
    program = net.finish(quantized(net, total, 2.0**-40))
    assert_gives(result(program, 1, passes=[shorten_epilogues()]), [0])


def test_an_offset_that_wraps_stays_out_of_the_bias():
    net = Network("i8")
    real = dequantized(net, net.elementwise("sub", net.input(1), 1), 1)
    program = net.finish(net.elementwise("add", real, 0.5))
    assert_gives(result(program, -128, passes=[shorten_epilogues()]), [127.5])


@pytest.mark.parametrize("precision", ["int8", "fp8", "int4_weights"])
def test_an_infinite_weight_is_not_quantized(precision):
    net, x = Network(), f32([1, 2])
    program = net.finish(net("dot", net.input(1, 2), net.literal(f32([INF, 3], [1, 4]))))
    df.quantize(program, df.Precision(**{precision: True}, calibration={"x0": x}))
    assert_gives(result(program, x), [INF, 11])


def test_int4_weights_that_would_decode_to_an_infinity():
    net = Network("f16")
    weights = net.literal(np.array([[65504], [-65504]], np.float16))
    df.quantize_int4_weights(program := net.finish(net("dot", net.input(1, 2), weights)))
    assert_gives(result(program, [0.5, 0.25]), [16376])


MOVED_MASKS = {
    "pad": lambda net, x, fill: net("pad", x, pads=[0, 1], value=fill),
    "concat": lambda net, x, fill: net("concat", x, net.literal(f32(fill))),
    "gather": lambda net, x, fill: net(
        "gather", net.literal(f32(fill, 1)), net.convert(net("pad", x, pads=[0, 1]), df.DType.I32)
    ),
}


@pytest.mark.parametrize("name", MOVED_MASKS)
def test_a_finite_mask_stays_finite_in_f16_however_it_is_moved(name):
    net = Network()
    mask = net.reshape(MOVED_MASKS[name](net, net.input(1), -1e30), (1, 2))
    df.quantize_fp16(program := net.finish(net("dot", mask, net.input(2, 2))))
    assert_gives(result(program, 1, np.eye(2)), [1, -65504])


def test_a_pad_with_a_value_that_f16_lacks_stays_in_f32():
    net = Network()
    df.quantize_fp16(program := net.finish(net("pad", net.input(1), pads=[0, 1], value=1e6)))
    assert_gives(result(program, 1), [1, 1e6])

"""int8, fp8 and int4: calibration, integer roots, and what is stored."""

import weakref

import numpy as np
import pytest

from dotfuse import DType, InputError, get_target
from dotfuse.dialects.generate import generate_inputs
from dotfuse.pipelines.quantization import (
    Precision,
    quantize,
    quantize_fp8,
    quantize_int4_weights,
    quantize_int8,
)
from tests.passes.graphs import random_program
from tests.passes.networks import MASK, Network, residual_network, transformer
from tests.passes.support import GPU, after, fused, mlir_ops, operators, roots, stored_types
from tests.support import relative_error


def samples_for(program, count=3, given=None):
    return [generate_inputs(program, given, seed) for seed in range(count)]


def error_of(quantized, original, inputs):
    assert quantized.get_output_shapes() == original.get_output_shapes()
    return relative_error(quantized.eval(inputs)[0], original.eval(inputs)[0])


def steps(program):
    return [step for op in mlir_ops(program) for step in op.modules[0]]


def one_dot(weights=None):
    net = Network()
    b = net.weights(16, 8) if weights is None else net.literal(weights.astype(np.float32))
    return net.finish(net("dot", net.input(64, b.shape.lens[0]), b))


def test_a_residual_network_is_i8_from_layer_to_layer():
    program, samples = residual_network(), samples_for(residual_network())
    quantize(program, Precision(int8=True, fp16=True, calibration=samples))
    assert error_of(program, residual_network(), samples[0]) < 0.03
    result = fused(program, GPU, tolerance=1e-3)
    assert len(roots(result)) == len(roots(fused(residual_network(), GPU)))
    *layers, last, _, _ = mlir_ops(result)
    assert {op.shape.dtype for op in layers} == {DType.I8} and last.shape.dtype is DType.F16
    assert not {"sub", "mul", "div"} & {x.name for op in layers[1:] for x in op.modules[0]}


def test_a_transformer_keeps_its_seven_mlir_ops_a_layer():
    program, samples = transformer(2), samples_for(transformer(2), given=MASK)
    quantize(program, Precision(int8=True, fp16=True, calibration=samples))
    assert error_of(program, transformer(2), samples[0]) < 0.05
    result = fused(program, inputs=MASK, tolerance=1e-3)
    assert roots(result).count("quant_dot") == 8 and len(roots(result)) == 16
    assert stored_types(result) == {DType.I8, DType.F16}


@pytest.mark.parametrize(
    ("arch", "flavour"),
    [
        (None, DType.F8E4M3FN),
        ("gfx942", DType.F8E4M3FNUZ),
        ("gfx950", DType.F8E4M3FN),
        ("gfx942,gfx1201", DType.F8E4M3FN),
    ],
)
@pytest.mark.parametrize("network", [one_dot, residual_network])
def test_fp8(network, arch, flavour):
    program, samples = network(), samples_for(network())
    quantize_fp8(program, arch and get_target(arch=arch), calibration=samples)
    assert 1e-3 < error_of(program, network(), samples[0]) < 0.1
    products = [x for x in steps(fused(program)) if x.name.endswith(("dot", "convolution"))]
    assert {x.shape.dtype for found in products for x in found.inputs} == {flavour}


def test_weights_have_a_scale_for_each_channel():
    weights = np.random.default_rng(0).normal(size=(16, 8)) * 10.0 ** np.arange(-4, 4)
    program, (sample,) = one_dot(weights), samples_for(one_dot(), 1)
    quantize_int8(program, calibration=[sample])
    got, want = program.eval(sample)[0], one_dot(weights).eval(sample)[0]
    assert max(map(relative_error, got.T, want.T)) < 0.02


def test_one_loud_column_does_not_drown_the_others():
    loudness = np.float32([100] + [1] * 15)
    weights = np.random.default_rng(0).normal(size=(16, 8)) / loudness[:, None]
    program, sample = one_dot(weights), {"x0": generate_inputs(one_dot())["x0"] * loudness}
    quantize_int8(program, calibration=[sample])
    assert error_of(program, one_dot(weights), sample) < 0.06
    assert roots(fused(program)) == ["pointwise", "quant_dot"]


def test_the_bias_makes_up_for_the_rounding_of_the_weights():
    net = Network()
    weights = np.full((4, 64, 1, 1), 0.4 / 127, np.float32)  # Each of these rounds to 0.
    weights[:, 0] = 1
    y = net("convolution", net.input(1, 64, 5, 5), net.literal(weights))
    original = net.finish(net.elementwise("add", y, net.weights(4, 1, 1, scale=0.01)))
    program, sample = original.copy(), {"x0": 1 + generate_inputs(original)["x0"] / 10}
    quantize_int8(program, calibration=[sample])
    assert error_of(program, original, sample) < 0.01


def test_a_percentile_ignores_outliers():
    samples = samples_for(one_dot(), 4)
    samples[1]["x0"][0] = 1000
    errors = []
    for percentile in (None, 99):
        program = one_dot()
        quantize_int8(program, calibration=samples, percentile=percentile)
        errors.append(error_of(program, one_dot(), samples[0]))
    assert errors[0] > 0.5 and errors[1] < 0.02


def test_calibration_streams():
    alive = []

    def stream():
        for seed in range(5):
            assert sum(found() is not None for found in alive) <= 1
            sample = generate_inputs(one_dot(), seed=seed)
            alive.append(weakref.ref(sample["x0"]))
            yield sample

    quantize_int8(one_dot(), calibration=stream())
    assert len(alive) == 5


@pytest.mark.parametrize("calibration", [None, []])
def test_generated_calibration_data_is_warned_of(calibration):
    with pytest.warns(UserWarning, match="no calibration data.*--calibration"):
        quantize_int8(one_dot(), None, calibration)


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        (iter([]), "holds no samples"),
        ([np.zeros((64, 16))], "sample 1 is a ndarray"),
        ([*samples_for(one_dot(), 1), {"y": 1}], "sample 2: Parameter not found: x0"),
    ],
)
def test_bad_calibration_data(calibration, message):
    with pytest.raises(InputError, match=message):
        quantize_int8(one_dot(), calibration=calibration)


def test_zeros_and_infinities_give_usable_scales():
    program, zeros = one_dot(np.zeros((16, 8))), np.zeros((64, 16), np.float32)
    quantize_int8(program, calibration=[{"x0": zeros}, {"x0": zeros + np.inf}])
    assert not program.eval({"x0": zeros + 1})[0].any()


def test_keep_float_exempts_a_layer():
    program = residual_network()
    quantize_int8(program, calibration=samples_for(program, 1), keep_float=["dot"])
    assert roots(fused(program))[-2:] == ["reduce_mean", "dot"]


class Pairs(Network):
    """Builds a model that arrives quantized."""

    def coding(self, dtype, lens, zero=None):
        low, high = DType.of(dtype).limits
        scale = self._random.uniform(0.01, 0.02, lens).astype(np.float32)
        zeros = self._random.integers(low, high, lens) if zero is None else np.full(lens, zero)
        return self.literal(scale), self.literal(np.asarray(zeros).astype(DType.of(dtype).numpy))

    def pair(self, x, dtype, lens=(), zero=None):
        coding = self.coding(dtype, lens, zero)
        return self.elementwise(
            "dequantizelinear", self.elementwise("quantizelinear", x, *coding), *coding
        )


@pytest.mark.parametrize("a_type", ["i8", "u8"])
@pytest.mark.parametrize("b_type", ["i8", "u8"])
def test_pairs_become_signed_integer_roots(a_type, b_type):
    net = Pairs()
    rows, columns = (
        net.pair(net.input(2, 5, 8), a_type, (5, 1)),
        net.pair(net.input(6, 8), b_type, (6, 1)),
    )
    product = net("dot", rows, net.broadcast(net.transpose(columns, [1, 0]), (2, 8, 6)))
    image, kernel = net.pair(net.input(2, 4, 5, 5), a_type), net.weights(6, 2, 3, 3)
    kernel = net.pair(kernel, b_type, (6, 1, 1, 1))
    convolved = net("convolution", image, kernel, padding=[1, 2], stride=[2, 1], group=2)
    found = steps(fused(net.finish(product, convolved), GPU, tolerance=1e-6))
    assert not {"dot", "convolution"} & {x.name for x in found}
    operands = (x for step in found if step.name.startswith("quant_") for x in step.inputs)
    assert {x.shape.dtype for x in operands} == {DType.I8}


def test_a_scale_along_the_summed_axis_keeps_the_float_dot():
    net = Pairs()
    a, b = net.pair(net.input(5, 8), "i8", (8,)), net.pair(net.weights(8, 6), "i8")
    assert "dot" in roots(fused(net.finish(net("dot", a, b))))


def test_requantization_is_in_the_epilogue_and_pooling_is_in_i8():
    net = Pairs()
    x = net.pair(net.input(1, 8, 6, 6), "u8")
    for _ in range(2):
        weights = net.pair(net.weights(8, 8, 3, 3, scale=0.1), "i8", (8, 1, 1, 1), zero=0)
        y = net.pair(net("convolution", x, weights, padding=[1, 1]), "u8")
        x = net.pair(net("add", y, x), "u8")
    program = fused(net.finish(net("pooling", x, mode="max", lengths=[2, 2])))
    assert roots(program) == ["pointwise", "quant_convolution", "quant_convolution", "pooling"]
    assert stored_types(program) == {DType.I8}


@pytest.mark.parametrize(("scale", "dropped"), [(0.5, True), (0.51, False)])
def test_a_pair_is_dropped_only_where_that_is_exact(scale, dropped):
    net = Network()
    zero = net.literal(np.int8(3))
    real = net.elementwise(
        "dequantizelinear", net.input(9, dtype="i8"), net.literal(np.float32(0.5)), zero
    )
    stored = net.elementwise("quantizelinear", real, net.literal(np.float32(scale)), zero)
    assert (
        "quantizelinear" not in operators(after(["narrow_storage"], net.finish(stored)))
    ) == dropped


@pytest.mark.parametrize("depth", [64, 48, 10])
def test_int4_weights_are_decoded_inside_the_dot(depth):
    weights = np.random.default_rng(0).normal(size=(depth, 8))
    program = one_dot(weights)
    quantize_int4_weights(program)
    assert 0.01 < error_of(program, one_dot(weights), generate_inputs(program)) < 0.12
    (op,) = mlir_ops(fused(program))
    assert max(op.inputs[1:], key=lambda x: x.shape.elements).shape.dtype is DType.U4


def test_int4_weights_with_f16_keep_q_k_and_v_as_one_dot():
    program = transformer(width=64)
    quantize(program, Precision(fp16=True, int4_weights=True))
    result = fused(program, inputs=MASK, tolerance=1e-2)
    assert roots(result).count("dot") == 4 and len(roots(result)) == 9


def test_f16_leaves_weights_that_are_already_int4_inside_the_dot():
    program = one_dot()
    quantize_int4_weights(program)
    quantize(program, Precision(fp16=True))
    assert roots(fused(program, tolerance=1e-2)) == ["pointwise", "dot"]


@pytest.mark.parametrize("name", ["int8", "fp8", "int4_weights"])
def test_random_programs(name):
    errors = []
    for seed in range(30):
        program, original = random_program(seed), random_program(seed)
        (sample,) = samples_for(program, 1)
        quantize(program, Precision(**{name: True}, calibration=[sample]))
        errors.append(error_of(program, original, sample))
        fused(program, GPU, tolerance=2e-2)
    assert np.quantile(errors, 0.9) < (0.02 if name == "int8" else 0.1)


@pytest.mark.parametrize("name", ["simplify_qdq", "rewrite_quantization"])
def test_nan_quantizes_to_the_lowest_value_before_and_after_a_pass(name):
    net, inputs = Pairs(), {"x0": np.float32([np.nan, -np.inf, 0.5])}
    nan, lowest, _ = after([name], net.finish(net.pair(net.input(3), "u8")), inputs=inputs).eval(
        inputs
    )[0]
    assert nan == lowest

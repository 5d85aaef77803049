"""Quantizing open programs."""

import numpy as np
import pytest

import dotfuse as df
from tests.dims.test_rewrites import BATCH, HEIGHT, LENGTH, WIDTH, fused_at
from tests.passes import networks
from tests.passes.support import operators, roots
from tests.support import relative_error

TOKENS = [{"b": 2, "n": 6}, {"b": 0, "n": 4}, {"b": 3, "n": 17}, {"b": 1, "n": 1}]
IMAGES = [{"b": 2, "h": 20, "w": 20}, {"b": 0, "h": 3, "w": 3}, {"b": 1, "h": 9, "w": 30}]


def samples_of(program, sizes):
    return [df.generate_inputs(program.with_dims(each)) for each in sizes]


def quantized(program, **precision):
    lowered = program.copy()
    return lowered, df.quantize(lowered, df.Precision(**precision))


@pytest.mark.parametrize(
    ("precision", "allowed"),
    [("fp16", 5e-3), ("bf16", 4e-2), ("int8", 5e-2), ("fp8", 0.15), ("int4_weights", 0.25)],
)
def test_a_transformer_gets_the_kernels_of_a_fixed_one(precision, allowed):
    program = networks.transformer(batch=BATCH, length=LENGTH)
    samples = samples_of(program, TOKENS)
    opened, _ = quantized(program, calibration=samples, **{precision: True})
    fixed, _ = quantized(networks.transformer(), calibration=samples[:1], **{precision: True})
    assert roots(fused_at(opened, [])) == roots(fused_at(fixed, []))
    for sample in samples:
        assert relative_error(opened.eval(sample)[0], program.eval(sample)[0]) < allowed


def test_images_of_several_sizes_calibrate_and_meet_a_budget():
    program = networks.residual_network(BATCH, HEIGHT, WIDTH)
    samples = samples_of(program, IMAGES)
    lowered, report = quantized(program, int8=True, calibration=samples, max_error=0.01)
    errors = [relative_error(lowered.eval(x)[0], program.eval(x)[0]) for x in samples]
    assert max(errors) == pytest.approx(report.error)
    assert report.error <= 0.01
    assert operators(lowered)["quant_convolution"]


def test_a_layer_that_no_sample_reaches_stays_in_floats():
    net = networks.Network()
    program = net.finish(net.linear(net.input(BATCH, 8), 4))
    with pytest.warns(UserWarning, match="empty in every calibration sample"):
        lowered, _ = quantized(program, int8=True, calibration=samples_of(program, [{"b": 0}]))
    assert "quant_dot" not in operators(lowered)


def test_a_sample_that_breaks_a_requirement_is_named():
    program = networks.residual_network(BATCH, HEIGHT, WIDTH)
    samples = [*samples_of(program, IMAGES[:1]), {"x0": np.zeros((1, 3, 0, 4), np.float32)}]
    with pytest.raises(df.InputError, match=r"calibration sample 2: .* makes h 0"):
        quantized(program, int8=True, calibration=samples)


@pytest.mark.parametrize("precision", ["fp16", "int8", "int4_weights"])
def test_the_angles_of_positions_keep_their_precision(precision):
    net = networks.Network()
    positions = net.reshape(net.convert(net("iota", length=LENGTH), df.DType.F32), (LENGTH, 1))
    angles = net("dot", positions, net.weights(1, 4))
    waves = net("sin", net("concat", angles, angles, axis=1))
    program = net.finish(net("mul", net.input(LENGTH, 8), waves))
    (sample,) = samples_of(program, [{"n": 3000}])
    lowered, _ = quantized(program, calibration=[sample], **{precision: True})
    assert relative_error(lowered.eval(sample)[0], program.eval(sample)[0]) < 1e-3

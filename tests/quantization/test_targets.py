"""Quantized programs on every target, against the reference."""

import numpy as np
import pytest

import dotfuse
from dotfuse import DType
from dotfuse.dialects.generate import generate_inputs
from dotfuse.pipelines.passes import PASSES
from dotfuse.pipelines.quantization import Precision, quantize, quantize_int8
from tests.passes.networks import MASK, Network, residual_network, transformer
from tests.support import relative_error


def assert_within_80_epsilons(got, want):
    rms = np.sqrt(np.mean((got.astype(np.float64) - want) ** 2))
    assert rms <= 80 * np.finfo(np.float32).eps * max(np.abs(got).max(), np.abs(want).max())


def test_quantize_dot_dequantize(target):
    net = Network()
    a, b = net.input(5, 16), net.input(16, 8)

    def through(*zero):
        stored = (
            net.elementwise("quantizelinear", x, net.literal(np.float32(scale)), *zero)
            for x, scale in ((a, 0.00738189), (b, 0.00787402))
        )
        scale = net.literal(np.float32(5.81251188e-05))
        return net.elementwise("dequantizelinear", net("quant_dot", *stored), scale)

    program = net.finish(through(), through(net.literal(np.int8(0))))
    inputs = generate_inputs(program)
    unsigned, signed = results = dotfuse.compile(program, target).run(inputs)
    for got, want in zip(results, program.eval(inputs), strict=True):
        assert_within_80_epsilons(got, want)
    x, y = inputs.values()
    assert relative_error(signed, x @ y) < 0.02
    assert relative_error(unsigned, np.maximum(x, 0) @ np.maximum(y, 0)) < 0.02


def test_quantize_int8_gives_one_program_whenever_its_pairs_are_expanded(target):
    net = Network()
    plain = net.finish(net("dot", net.input(5, 16), net.input(16, 8)))
    inputs, late, reference = generate_inputs(plain), plain.copy(), plain.copy()
    quantize_int8(reference, dotfuse.get_target("ref"), [inputs])
    quantize_int8(late, dotfuse.get_target(target), [inputs])
    assert late == reference
    early = late.copy()
    early.apply([PASSES["rewrite_quantization"]()])
    assert "quantizelinear" not in str(early)
    (want,) = reference.eval(inputs)
    assert 0 < relative_error(want, plain.eval(inputs)[0]) < 0.02
    for program in (early, late):
        assert_within_80_epsilons(dotfuse.compile(program, target).run(inputs)[0], want)


def test_integer_products_are_exact(target):
    net = Network()
    product = net("quant_dot", net.input(9, 40, dtype="i8"), net.input(40, 7, dtype="u8"))
    image, kernel = net.input(2, 16, 5, 5, dtype="u8"), net.input(4, 16, 3, 3, dtype="i8")
    program = net.finish(product, net("quant_convolution", image, kernel))
    random = np.random.default_rng(0)
    inputs = {
        name: random.integers(0, 256, shape.lens, np.uint8).view(shape.dtype.numpy)
        for name, shape in program.get_parameter_shapes().items()
    }
    for got, want in zip(
        dotfuse.compile(program, target).run(inputs), program.eval(inputs), strict=True
    ):
        assert DType.of(got.dtype) is DType.I32
        np.testing.assert_array_equal(got, want)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "names"),
    [(residual_network, ["int8"]), (transformer, ["fp16", "int4_weights"])],
    ids=["int8", "int4"],
)
def test_a_quantized_network(network, names, target):
    program = network()
    inputs = generate_inputs(program, MASK if network is transformer else None)
    quantize(program, Precision(**dict.fromkeys(names, True), calibration=[inputs]))
    (got,), (want,) = dotfuse.compile(program, target).run(inputs), program.eval(inputs)
    assert relative_error(got, want) < 5e-3

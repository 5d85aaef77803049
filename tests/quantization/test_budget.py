"""The error budget."""

import math

import numpy as np
import pytest

from dotfuse import DType
from dotfuse.dialects.generate import generate_inputs
from dotfuse.pipelines.quantization import Precision, quantize
from tests.passes.networks import Network
from tests.support import relative_error


def chain(gains):
    """Dots named by their places, each of which multiplies the size of its input by a gain."""
    net = Network()
    x = net.input(8, 16)
    for place, gain in enumerate(gains):
        net.origin = (f"layer{place}",)
        x = net("dot", x, net.weights(16, 16, scale=gain / 4))
    return net.finish(x)


def lowered(program, **options):
    copied, samples = program.copy(), [generate_inputs(program, seed=seed) for seed in range(3)]
    report = quantize(copied, Precision(calibration=iter(samples), **options))
    errors = (relative_error(copied.eval(x)[0], program.eval(x)[0]) for x in samples)
    return copied, report, max(errors)


def test_only_the_layers_that_overflow_stay_in_f32():
    program = chain([1, 500, 1000, 1e-3, 1e-2, 1])
    assert not math.isfinite(lowered(program, fp16=True)[2])
    result, report, error = lowered(program, fp16=True, max_error=0.01)
    assert error <= 0.01 and report.error == pytest.approx(error)
    narrow = [x.shape.dtype is DType.F16 for x in result.get_main_module() if x.name == "dot"]
    assert narrow == [True, True, False, False, True, True]
    assert "4 of 6 layers" in str(report)
    assert "layer2 stays above fp16, where it alone overflows" in str(report)


def test_a_budget_that_is_already_met_keeps_nothing():
    _, report, _ = lowered(chain([1, 1]), bf16=True, max_error=0.1)
    assert (report.kept, report.lowered) == ((), 2)


def test_a_budget_that_nothing_meets_keeps_everything():
    _, report, error = lowered(chain([1, 1, 1]), int8=True, fp16=True, max_error=1e-9)
    assert (len(report.kept), report.lowered, error) == (6, 0, 0)


def test_a_layer_that_int8_ruins_falls_back_to_f16():
    net = Network()
    x = net.linear(net.input(8, 16), 16)
    offset = net.literal(np.float32([[300]] + [[0]] * 7))
    x = net("layernorm", net.linear(net.elementwise("add", x, offset), 16))
    result, report, error = lowered(
        net.finish(net.linear(x, 16)), int8=True, fp16=True, max_error=0.05
    )
    assert [(kept.layer, kept.precision) for kept in report.kept] == [("dot#1", "int8")]
    assert error <= 0.05 < report.kept[0].error
    assert [x.shape.dtype for x in result.get_main_module() if x.name == "dot"] == [DType.F16]

"""Concats of many parts: their values, and how much code they take."""

import numpy as np
import pytest

import dotfuse as df
from tests.passes.networks import Network
from tests.passes.support import fused, mlir_ops, operators, optimized
from tests.support import Cases


def columns(build, x, order):
    return [build("slice", x, axes=[1], starts=[i], ends=[i + 1]) for i in order]


def scaled(build, parts, names=("mul",)):
    steps = (build.elementwise(names[i % len(names)], x, i + 1.5) for i, x in enumerate(parts))
    return build("concat", *steps, axis=1)


def table(count, names=("mul",)):
    net = Network()
    return net.finish(scaled(net, columns(net, net.input(8, count), range(count)), names))


def separate_inputs(count):
    net = Network()
    return net.finish(scaled(net, [net.input(8, 1) for _ in range(count)]))


def lines_of_code(program):
    return df.read_stage(program, "mlir", arch="x86-64-v4").count("\n")


def test_the_scaled_columns_of_one_table_are_one_multiplication():
    (op,) = mlir_ops(fused(table(200)))
    assert set(operators(op.modules[0])) == {"@param", "multibroadcast", "mul", "@return"}
    assert sorted(x.shape.elements for x in op.inputs) == [200, 8 * 200]


@pytest.mark.parametrize("fp16", [False, True])
def test_their_code_does_not_grow(fp16):
    programs = table(64), table(256)
    for program in programs:
        df.quantize(program, df.Precision(fp16=fp16))
    few, many = map(lines_of_code, programs)
    assert many < 1.2 * few


def test_separate_inputs_share_their_kernels():
    assert lines_of_code(separate_inputs(210)) < 4 * 210


def test_parts_that_differ_are_not_repeated_for_each_lane():
    assert lines_of_code(table(60, ("mul", "add"))) < 60 * 60


def test_a_short_concat_keeps_its_arithmetic_beside_what_computes_its_parts():
    assert operators(optimized(table(15)))["mul"] == 15


def test_long_concats_are_right(target):
    cases = Cases()
    build, x = cases.build, cases.random("f32", 5, 40)
    shuffled = columns(build, x, np.random.default_rng(0).integers(40, size=20).tolist())
    cases.add("runs", build("concat", x, *shuffled, x, axis=1))
    cases.add("shuffled", scaled(build, shuffled))
    cases.add("unlike", scaled(build, shuffled[:7], ("mul", "add")))
    for dtype in ("bool", "i8", "f16"):
        parts = [cases.random(dtype, 4, n) for n in (1, 2, 3, 5, 7)]
        cases.add(dtype, build("concat", *parts, axis=1))
    cases.check(target)


def test_growing_concats_share_their_first_parts():
    net = Network()
    parts = [net.input(2, 3) for _ in range(18)]
    program = fused(net.finish(*(net("concat", *parts[:n], axis=1) for n in (16, 17, 18))))
    assert len(mlir_ops(program)) == 4

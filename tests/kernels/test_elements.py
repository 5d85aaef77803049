"""Kernels without a matrix product: reductions, pooling and data movement."""

import ml_dtypes
import numpy as np
import pytest

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering.kernels import quick
from dotfuse.pipelines.compiler import compile
from tests.kernels.support import assert_scheduled
from tests.support import Cases, slow


@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_reductions(target, dtype):
    cases = Cases()
    build = cases.build
    total = build("add", cases.random(dtype, 2, 9, 384), cases.random(dtype, 2, 9, 384))
    cases.add("norm", build.elementwise("mul", build("layernorm", total), cases.random(dtype, 384)))
    cases.add("its input", total)
    cases.add("odd rows", build("softmax", cases.random(dtype, 5, 197), axis=1))
    cases.add("long rows", build("logsoftmax", cases.random(dtype, 2, 20004), axis=1))
    cases.add("columns", build("softmax", cases.random(dtype, 3, 50, 12), axis=1))
    cases.add("global pool", build("reduce_mean", cases.random(dtype, 2, 7, 7, 40), axes=[1, 2]))
    cases.add("apart", build("reduce_max", cases.random(dtype, 6, 5, 7), axes=[0, 2]))
    assert_scheduled(cases, target)


def test_integer_and_logical_reductions(target):
    cases = Cases()
    for name, dtype in [("sum", "i64"), ("min", "i8"), ("max", "u32"), ("all", "bool")]:
        cases.add(
            name,
            cases.build(
                f"reduce_{name}", cases.random(dtype, 30, 3 if name == "all" else 300), axes=[1]
            ),
        )
    assert_scheduled(cases, target)


def test_places_of_extremes(target):
    cases = Cases()
    ties = np.tile(np.float32([1, 7, -np.inf, 7, -np.inf]), (3, 41))
    ties[1, [9, 100]] = np.nan
    for name, x, axis in [
        ("argmax", cases.given(ties), 1),
        ("argmin", cases.random("u8", 300, 8), 0),
    ]:
        for last in (False, True):
            cases.add(name, cases.build(name, x, axis=axis, select_last_index=last))
    assert_scheduled(cases, target)


def test_functions_that_end_in_f16_are_right_to_the_last_place(target):
    cases = Cases()
    every_f16 = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    x = cases.given(every_f16)
    for name in ("exp", "erf", "tanh", "sigmoid"):
        cases.add(name, cases.build(name, x))
    cases.add("div", cases.build.elementwise("div", x, 3))
    results = compile(cases.program, target).run(cases.inputs)
    for got, want in zip(results, cases.program.eval(cases.inputs), strict=True):
        np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=2**-10, atol=2**-24)


def test_quotients_are_rounded_correctly(target):
    cases = Cases()
    a, b = cases.random("f32", 4096), cases.random("f32", 4096)
    cases.add("random", cases.build("div", a, b))
    cases.check(target, tolerance=0)


def test_the_tail_of_gelu_keeps_its_digits(target):
    cases = Cases()
    cases.add("gelu", cases.build("gelu", cases.given(np.linspace(-4, 0, 512, dtype=np.float16))))
    (got,), (want,) = (
        compile(cases.program, target).run(cases.inputs),
        cases.program.eval(cases.inputs),
    )
    np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=2**-10, atol=2**-21)


def gelu_forms(build, x):
    """As exporters write it, and then some near misses. Each says whether it is taken whole."""
    apply = build.elementwise

    def curve(argument=x, slope=0.70703125, offset=1):
        return apply("add", apply("erf", apply("mul", argument, slope)), offset)

    yield True, apply("mul", apply("mul", x, curve()), 0.5)
    yield True, apply("mul", apply("mul", x, 0.5), curve())
    yield True, apply("mul", apply("mul", curve(), 0.5), x)
    yield True, apply("mul", x, curve(slope=0.25))
    yield False, apply("mul", x, curve(slope=-0.5))
    yield False, apply("mul", apply("mul", x, -0.5), curve())
    yield False, apply("mul", x, curve(offset=2))
    yield False, apply("mul", x, curve(apply("abs", x)))
    yield False, apply("mul", x, curve(slope=1e20))


@pytest.mark.parametrize("dtype", ["f16", slow("bf16")])
def test_gelu_in_any_order_is_right_to_the_last_place(target, dtype):
    cases, narrow = Cases(), DType.of(dtype)
    build = cases.build
    every = np.arange(1 << 16, dtype=np.uint16).view(narrow.numpy)
    size = np.abs(every.astype(np.float32))
    every = np.where(np.isfinite(size) & ((size > 1e18) | (size < 1e-30)), every[0], every)
    x = build.convert(cases.given(every), DType.F32)
    for number, (is_whole, form) in enumerate(gelu_forms(build, x)):
        assert (quick.Gelu.of(form) is not None) == is_whole
        cases.add(f"form {number}", build.convert(form, narrow))
    results = compile(cases.program, target).run(cases.inputs)
    last_place = float(ml_dtypes.finfo(narrow.numpy).eps)
    for got, want in zip(results, cases.program.eval(cases.inputs), strict=True):
        got, want = got.astype(float), want.astype(float)
        np.testing.assert_allclose(got, want, rtol=last_place, atol=2**-20)


def test_pooling_and_movement(target):
    cases = Cases()
    build, image = cases.build, cases.random("f16", 2, 8, 11, 10)
    window = {"lengths": [3, 3], "stride": [2, 2], "padding": [1, 1]}
    cases.add("max", build("pooling", image, mode="max", **window))
    cases.add("average", build("pooling", image, mode="average", ceil_mode=True, **window))
    parts = [cases.random("f32", 3, n) for n in (4, 8, 4, 5)]
    cases.add("aligned concat", build("concat", *parts[:3], axis=1))
    cases.add("like parts", build("concat", *(cases.random("f32", 1, 2) for _ in range(4))))
    cases.add("ragged concat", build("concat", *parts[1:], build("exp", parts[0]), axis=1))
    cases.add(
        "pad", build("pad", build("reverse", parts[1], axes=[1]), pads=[1, 3, 0, 1], value=2.5)
    )
    rows = cases.given(np.array([[2, -1], [0, -3]], np.int64))
    cases.add("gathered rows", build("gather", parts[1], rows, axis=0))
    cases.add("gathered columns", build("gather", parts[3], rows, axis=1))
    assert_scheduled(cases, target)


def test_integer_means_and_4_bit_products(target):
    cases = Cases()
    for dtype, length in [("i8", 300), ("u4", 20), ("i32", 7), ("u64", 5)]:
        cases.add(dtype, cases.build("reduce_mean", cases.random(dtype, 4, length), axes=[1]))
    cases.add("dot", cases.build("dot", cases.random("i4", 3, 9), cases.random("i4", 9, 5)))
    assert_scheduled(cases, target)

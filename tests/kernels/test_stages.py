"""What no one kernel suits is cut into stages, and what is left says why."""

import pytest

from dotfuse import Builder, Module, Shape
from dotfuse.dialects.ops.nested import MlirOp
from dotfuse.pipelines.compiler import lower
from tests.kernels.support import assert_scheduled
from tests.support import Cases, slow


@pytest.mark.parametrize(("dtype", "width"), [("f64", 8), slow("f16", 512), slow("f32", 9000)])
def test_attention_that_fits_no_tile(target, dtype, width):
    cases = Cases()
    q, k, v = (cases.random(dtype, 2, rows, width) for rows in (5, 7, 7))
    attention = cases.build("attention", q, k, v, cases.random(dtype, 2, 5, 7), scale=width**-0.5)
    cases.add("attention", cases.build("neg", attention))
    assert_scheduled(cases, target)


@pytest.mark.slow
def test_products_of_wide_heads_may_be_beyond_f16(target):
    cases = Cases()
    q, k, v = (cases.random("f16", rows, 600) for rows in (5, 7, 7))
    for name in ("x0", "x1"):
        cases.inputs[name] = cases.inputs[name] * 200
    cases.add("attention", cases.build("attention", q, k, v, scale=1e-6))
    assert_scheduled(cases, target)


def test_a_group_with_several_roots(target):
    body = Module("by_hand", bypass=True)
    build, x = Builder(body), body.add_parameter("x", Shape("f32", (3, 8)))
    best = build("topk", build("prefix_scan_sum", build("abs", x), axis=1), k=2, axis=1)
    values, places = build.unpack(best)
    total = build("reduce_sum", values, axes=[0])
    body.add_return([total, places, build("neg", total), total])
    cases = Cases()
    cases.add("group", cases.build(MlirOp(best.op), cases.random("f32", 3, 8), modules=[body]))
    assert_scheduled(cases, target)


def test_a_refusal_gives_its_reason():
    cases = Cases()
    x = cases.build.module.add_parameter("x", Shape("i8", (2, 1 << 30)))
    cases.add("large", cases.build("neg", x))
    (reason,) = lower(cases.program, arch="sm_90").fallbacks.values()
    assert "i8[2,1073741824]" in reason and "at most 2^30 elements" in reason

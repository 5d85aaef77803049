"""What no one kernel suits is cut into stages, and what is left says why."""

import pytest

from dotfuse import Builder, Shape, make_op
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


class GroupEverything:
    name = "group_everything"

    def apply(self, module):
        if module.name != "main":
            return
        body, old = module.copy("group"), [x for x in module if x.inputs][:-1]
        body.bypass, build = True, Builder(module, module.last)
        group = build(MlirOp(make_op("topk", k=2)), *module.bound_parameters, modules=[body])
        module.add_return(build.unpack(group), module.result_names)
        for instruction in reversed(old):
            module.remove_instruction(instruction)


def test_a_group_with_several_roots(target):
    cases = Cases()
    build, x = cases.build, cases.random("f32", 3, 8)
    best = build("topk", build("prefix_scan_sum", build("abs", x), axis=1), k=2, axis=1)
    values, places = build.unpack(best)
    total = build("reduce_sum", values, axes=[0])
    for value in (total, places, build("neg", total), total):
        cases.add("group", value)
    assert "_stage" in lower(cases.program, target, passes=[GroupEverything()]).mlir
    assert_scheduled(cases, target, passes=[GroupEverything()])


def test_a_refusal_gives_its_reason():
    cases = Cases()
    x = cases.build.module.add_parameter("x", Shape("i8", (2, 1 << 30)))
    cases.add("large", cases.build("neg", x))
    (reason,) = lower(cases.program, arch="sm_90").fallbacks.values()
    assert "i8[2,1073741824]" in reason and "at most 2^30 elements" in reason

"""What real drivers need of the SPIR-V, and lavapipe does not show."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from iree.compiler import ir

import dotfuse as df
from dotfuse.dialects.device import Ability
from dotfuse.lowering.tensors import nested_ops
from dotfuse.pipelines.backends.vulkan import spirv
from dotfuse.pipelines.backends.vulkan.ranges import _like, _where
from dotfuse.pipelines.backends.vulkan.syntax import Requirements, emit
from dotfuse.pipelines.iree.process import IreeError
from tests.support import Cases, require

PROGRAM = """
    x = @param:x -> f16[1,8,30]
    w = @literal{seed=1} -> f16[8,8,3]
    a = @param:a -> f32[12,100]
    b = @param:b -> f32[12,100]
    padded = convolution[padding={1}](x, w)
    quotient = div(a, b)
    product = mul(quotient, b)
    total = reduce_sum[axes={1}](product)
    @return(padded, total)"""


def shaders(**options):
    return df.read_stage(df.parse_text(PROGRAM), "asm", arch="ampere", **options)


def test_no_promise_lets_a_driver_drop_a_guard_or_regroup_floats():
    text = shaders()
    assert "signed_wrap" not in text and "SignedZeroInfNanPreserve" in text
    arithmetic = [
        line for line in text.splitlines() if "spirv.FAdd" in line or "spirv.FMul" in line
    ]
    assert arithmetic and all("no_contraction" in line for line in arithmetic)
    assert text.count("spirv.FDiv") == 2 * text.count("spirv.FOrdNotEqual") > 0
    assert "non_writable" in text


def test_a_shader_that_sums_in_memory_has_no_read_only_buffer():
    (summing,) = (s for s in shaders(portable=True).split("spirv.module") if "spirv.FDiv" in s)
    assert "spirv.mlir.loop" in summing and "non_writable" not in summing


def test_more_workgroups_than_the_device_allows_are_refused(monkeypatch):
    require("vulkan")
    program = df.parse_text("x = @param:x -> f32[65536]\ny = relu(x)")
    (small := df.compile(df.parse_text("x = @param:x -> f32[1]\ny = relu(x)"), "vulkan")).wait()
    monkeypatch.setattr(small._open().queue.device, "largest_grid", [8, 8, 8])
    with pytest.raises(df.UnsupportedError, match=r"workgroups, and the device allows \[8, 8, 8\]"):
        df.compile(program, "vulkan").run(df.generate_inputs(program))


def test_only_a_rounding_that_is_read_back_is_pinned():
    def pins(last):
        text = f"x = @param:x -> f32[64]\nh = convert[target_type=f16](x)\ny = {last}"
        return df.read_stage(df.parse_text(text), "asm", arch="ampere").count("dense<-2>")

    assert (pins("identity(h)"), pins("mul(h, h)")) == (0, 1)


def as_the_weakest_driver(correct, module, device):
    """Corrects the shaders as for a card. Then gives 7 wherever Vulkan defines no result."""
    declared = correct(module, replace(device, abilities=device.abilities - {Ability.EMULATED}))
    for op in nested_ops(module):
        if op.name not in ("spirv.FDiv", "spirv.GL.Sqrt", "spirv.GL.InverseSqrt"):
            continue
        x, kind = op.operands[len(op.operands) - 1], op.result.type
        with ir.InsertionPoint(op):
            right, wrong = emit(op.name.removeprefix("spirv."), kind, *op.operands), _like(x, 7)
            if op.name == "spirv.FDiv":
                size = emit("GL.FAbs", kind, x)
                beyond = _where(size, "Equal", _like(x, np.inf), right, wrong)
                result = _where(size, "GreaterThan", _like(x, 2.0**126), beyond, right)
            else:
                relation = "LessThan" if op.name == "spirv.GL.Sqrt" else "LessThanEqual"
                result = _where(x, relation, _like(x, 0), wrong, right)
        op.result.replace_all_uses_with(result)
        op.erase()
    return declared


def test_no_result_rests_on_what_vulkan_leaves_undefined(monkeypatch):
    require("vulkan")
    monkeypatch.setattr(spirv, "correct", partial(as_the_weakest_driver, spirv.correct))
    sizes = np.float32([0, 1e-30, 0.5, 3, 2.0**126, 1.7e38, 3e38, np.inf, np.nan])
    cases = Cases()
    a, b = map(cases.given, np.meshgrid(*[np.concatenate([sizes, -sizes])] * 2))
    cases.add("div", cases.build("div", a, b))
    for name in ("sqrt", "rsqrt", "acos", "asin"):
        cases.add(name, cases.build(name, a))
    results = df.compile(cases.program, "vulkan", cache=False).run(cases.inputs)
    for got, want in zip(results, cases.program.eval(cases.inputs), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6, atol=2e-38)


def test_an_attribute_of_an_unknown_form_is_an_error():
    with ir.Context(), ir.Location.unknown():
        shader = ir.Module.create().operation
        shader.attributes["vce_triple"] = ir.StringAttr.get("v2")
        with pytest.raises(IreeError, match="does not know how to read"):
            Requirements.of(shader)

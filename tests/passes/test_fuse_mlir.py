"""`fuse_pointwise` and `fuse_mlir`: names, parameters, and what is refused."""

import pytest

from dotfuse.dialects.program import parse_text
from dotfuse.pipelines.passes import PASSES
from tests.passes.support import (
    after,
    assert_rewrites,
    assert_unchanged,
    fused,
    mlir_ops,
    operators,
    roots,
)

FUSE = [PASSES["fuse_mlir"](enable_extra=True), "dead_code_elimination"]

DOT_ADD = """
    a = @param:a -> f32[1,3,3]
    b = @param:b -> f32[1,3,3]
    x = @param:x -> f32[1,3,3]
    d = dot(a, b)
    p = pointwise(d, x), [main:pointwise0]
    @return(p)
    module main:pointwise0 bypass
    x0 = @param:x0 -> f32[]
    x1 = @param:x1 -> f32[]
    s = add(x0, x1)
    @return(s)"""


def quant_dot_then(op):
    return f"""
        a = @param:a -> i8[5,4]
        b = @param:b -> i8[4,3]
        d = quant_dot(a, b)
        p = pointwise(d), [main:pointwise0]
        @return(p)
        module main:pointwise0 bypass
        x0 = @param:x0 -> i32[]
        y = {op}(x0)
        @return(y)"""


def dot_then(dtype, *lines):
    head = [f"{name} = @param:{name} -> {dtype}[4,4]" for name in "abx"]
    return "\n".join([*head, "d = dot(a, b)", *lines])


def refusals(program):
    return [x.message for x in program.get_main_module().remarks if not x.applied]


def test_fuse_pointwise_numbers_its_modules_and_draws_scalars_in():
    assert_rewrites(
        ["fuse_pointwise"],
        """
        x = @param:x -> f32[2,3]
        y = @param:y -> f32[2,3]
        c = @literal{0.5} -> f32[]
        half = multibroadcast[out_lens={2,3}](c)
        s = add(x, y)
        t = mul(s, half)
        u = mul(t, s)
        v = relu(u)
        @return(u, v)""",
        """
        x = @param:x -> f32[2,3]
        y = @param:y -> f32[2,3]
        u = pointwise(x, y), [main:pointwise0]
        v = pointwise(u), [main:pointwise1]
        @return(u, v)
        module main:pointwise0 bypass
        x0 = @param:x0 -> f32[]
        x1 = @param:x1 -> f32[]
        half = @literal{0.5} -> f32[]
        s = add(x0, x1)
        t = mul(s, half)
        u = mul(t, s)
        @return(u)
        module main:pointwise1 bypass
        x0 = @param:x0 -> f32[]
        v = relu(x0)
        @return(v)""",
    )


@pytest.mark.parametrize("marker", [" bypass", ""])
def test_dot_and_add(marker):
    assert_rewrites(
        FUSE,
        DOT_ADD.replace(" bypass", marker),
        """
        a = @param:a -> f32[1,3,3]
        b = @param:b -> f32[1,3,3]
        x = @param:x -> f32[1,3,3]
        f = mlir_op[op=dot](x, a, b), [mlir_main:pointwise0]
        @return(f)
        module mlir_main:pointwise0 bypass
        x1 = @param:x1 -> f32[1,3,3]
        y0 = @param:y0 -> f32[1,3,3]
        y1 = @param:y1 -> f32[1,3,3]
        d = dot(y0, y1)
        s = add(d, x1)
        @return(s)""",
    )


def test_quant_dot_and_abs():
    assert_rewrites(
        FUSE,
        quant_dot_then("abs"),
        """
        a = @param:a -> i8[5,4]
        b = @param:b -> i8[4,3]
        f = mlir_op[op=quant_dot](a, b), [mlir_main:pointwise0]
        @return(f)
        module mlir_main:pointwise0 bypass
        y0 = @param:y0 -> i8[5,4]
        y1 = @param:y1 -> i8[4,3]
        d = quant_dot(y0, y1)
        y = abs(d)
        @return(y)""",
    )


@pytest.mark.parametrize("op", ["tanh", "exp", "sqrt", "erf", "sigmoid", "recip"])
def test_a_transcendental_on_integers_stays_apart_with_a_reason(op):
    source = quant_dot_then(op)
    assert after(FUSE, source) == parse_text(source)
    assert refusals(after(FUSE, source)) == [
        f"quant_dot and {op} stay apart: {op} does not fuse on i32"
    ]
    assert roots(fused(source)) == ["quant_dot", "pointwise"]
    assert_unchanged(FUSE, source.replace("@return(p)", ""))


@pytest.mark.parametrize(
    ("dtype", "line"), [("f64", "y = add(d, x)"), ("f32", "y = convert[target_type=f64](d)")]
)
def test_f64_never_fuses(dtype, line):
    program = fused(dot_then(dtype, line))
    assert roots(program) == ["dot", "pointwise"]
    assert "does not fuse on f64" in refusals(program)[0]


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "i32"])
@pytest.mark.parametrize("op", ["min(d, x)", "greater(d, x)", "nearbyint(d)", "clip(d, a, x)"])
def test_comparisons_and_rounding_fuse(dtype, op):
    assert roots(fused(dot_then(dtype, f"y = {op}"))) == ["dot"]


def test_without_enable_extra_only_convolutions_fuse():
    only_convolutions = [PASSES["fuse_mlir"](enable_extra=False)]
    assert_unchanged(only_convolutions, DOT_ADD)
    convolution = DOT_ADD.replace("x -> f32[1,3,3]", "x -> f32[1,1,1]").replace(
        "dot", "convolution"
    )
    assert roots(after(only_convolutions, convolution)) == ["convolution"]
    assert PASSES["fuse_mlir"]().enable_extra


def test_a_separate_pass_wraps_a_lone_root():
    source = dot_then("f32", "@return(d)")
    assert_unchanged(FUSE, source)
    (wrapped,) = mlir_ops(after(["wrap_roots"], source))
    assert list(wrapped.modules[0].get_parameter_shapes()) == ["y0", "y1"]


def test_each_operand_is_a_parameter_even_if_it_is_the_same_tensor():
    (op,) = mlir_ops(fused("a = @param:a -> f32[4,4]\nd = dot(a, a)\ns = add(d, a)"))
    assert sorted(op.modules[0].get_parameter_shapes()) == ["x1", "y0", "y1"]


def test_a_root_with_other_users_is_a_second_result():
    (op,) = mlir_ops(fused(dot_then("f32", "r = relu(d)", "@return(d, r)")))
    assert len(op.shape.parts) == 2 and operators(op.modules[0])["dot"] == 1


def test_a_sum_of_two_roots_joins_the_later():
    first, second = mlir_ops(fused(dot_then("f32", "e = dot(x, b)", "s = add(e, d)")))
    assert "add" not in operators(first.modules[0]) and first in second.inputs


def test_a_later_dot_that_gives_a_bias_moves_first():
    lines = "t = @param:t -> f32[1,4]", "w = @param:w -> f32[4,4]", "e = dot(t, w)"
    program = fused(
        dot_then("f32", *lines, "m = multibroadcast[out_lens={4,4}](e)", "s = add(d, m)")
    )
    assert roots(program) == ["dot", "dot"]


def test_a_sum_joins_the_longer_branch_so_that_a_shortcut_runs_beside_it():
    program = fused(
        dot_then("f32", "e = dot(d, b)", "shortcut = dot(x, b)", "s = add(e, shortcut)")
    )
    first, shortcut, last = mlir_ops(program)
    assert {first, shortcut} <= set(last.inputs) and first not in shortcut.inputs


def test_parameters_that_are_declared_late_keep_their_order():
    late = [f"{name} = @param:{name} -> f32[4,4]" for name in "yz"]
    sums = "f = dot(z, b)", "s = add(e, f)", "t = neg(y)", "@return(s, t)"
    program = fused(dot_then("f32", "e = dot(d, b)", *late, *sums))
    assert list(program.get_parameter_shapes()) == list("abxyz")


def test_an_input_that_needs_the_root_is_refused():
    program = fused(dot_then("f32", "c = prefix_scan_sum(d)", "s = add(d, c)"))
    assert roots(program) == ["dot", "prefix_scan_sum", "pointwise"]
    assert "another input needs the dot" in refusals(program)[0]


def test_computation_on_an_operand_stays_outside():
    program = fused(dot_then("f32", "r = relu(x)", "e = dot(r, b)"))
    assert roots(program) == ["pointwise", "dot"]


def test_origins_merge_with_the_roots_first():
    program = parse_text(dot_then("f32", "n = neg(x)", "s = add(n, d)"))
    for instruction in program.get_main_module():
        instruction.origin = (instruction.name,)
    assert mlir_ops(fused(program))[0].origin == ("dot", "neg", "add")

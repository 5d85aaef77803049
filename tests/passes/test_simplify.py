"""The driver, and the rules for dead code, views, arithmetic and constants."""

import numpy as np
import pytest

from dotfuse import Builder, CompilerError, InputError, Program, Shape
from dotfuse.dialects.program import parse_text
from dotfuse.pipelines.passes import PASSES
from dotfuse.pipelines.passes.rewrite import Rewrite, rule
from dotfuse.pipelines.pipeline import optimization_passes
from tests.passes.support import (
    after,
    assert_rewrites,
    assert_unchanged,
    fused,
    operators,
    optimized,
    roots,
)

X = "x = @param:x -> f32[2,3,4]\n"


def program(lines):
    return X + "\n".join(line.strip() for line in lines.split(";")) + "\n@return(y)"


def literals(found):
    return [x.literal for x in found.get_main_module() if x.literal is not None]


def test_rules_that_never_settle_are_named():
    @rule("neg")
    def negate_again(root, build):
        return build("neg", *root.inputs)

    with pytest.raises(CompilerError, match=r"'looping' does not settle.*negate_again"):
        parse_text(program("y = neg(x)")).apply([Rewrite("looping", (negate_again,))])


def test_a_rule_may_not_change_a_shape():
    @rule("neg")
    def flatten_instead(root, build):
        return build("flatten", *root.inputs)

    with pytest.raises(CompilerError, match="rule 'flatten_instead' turned neg"):
        parse_text(program("y = neg(x)")).apply([Rewrite("wrong", (flatten_instead,))])


def test_what_a_rule_builds_before_it_declines_is_erased():
    @rule("neg")
    def change_of_mind(root, build):
        build("abs", build("relu", *root.inputs))

    assert_unchanged([Rewrite("declining", (change_of_mind,))], program("y = neg(x)"))


def test_dead_code_goes_but_parameters_stay():
    unused = "z = @param:z -> f32[1];"
    before = program(unused + "a = relu(x); b = neg(a); y = abs(x)")
    assert_rewrites(["dead_code_elimination"], before, program(unused + "y = abs(x)"))


def test_common_subexpressions_merge():
    constant = "@literal{seed=1} -> f32[2,3,4]"
    assert_rewrites(
        ["eliminate_common_subexpression"],
        program(f"c = {constant}; d = {constant}; a = mul(x, c); b = mul(x, d); y = add(a, b)"),
        program(f"c = {constant}; a = mul(x, c); y = add(a, a)"),
    )


def test_zeros_of_different_signs_do_not_merge():
    pads = "pads={1,0,0,0,0,0}"
    source = program(
        f"a = pad[{pads}, value=0.0](x); b = pad[{pads}, value=-0.0](x); y = add(a, b)"
    )
    assert_unchanged(["eliminate_common_subexpression"], source)


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        (
            "a = transpose[permutation={1,0,2}](x); y = transpose[permutation={0,2,1}](a)",
            "y = transpose[permutation={1,2,0}](x)",
        ),
        ("a = reshape[dims={6,4}](x); y = reshape[dims={-1}](a)", "y = reshape[dims={24}](x)"),
        (
            "a = reshape[dims={1,24}](x); y = transpose[permutation={1,0}](a)",
            "y = reshape[dims={24,1}](x)",
        ),
        (
            "a = slice[axes={2}, starts={-1}, ends={-9}, steps={-1}](x);"
            "y = slice[axes={-1}, starts={1}, ends={9}, steps={2}](a)",
            "y = slice[axes={2}, starts={2}, ends={-5}, steps={-2}](x)",
        ),
        (
            "n = neg(x); c = concat[axis=1](n, x); y = slice[axes={1}, starts={4}, ends={6}](c)",
            "y = slice[axes={1}, starts={1}, ends={3}](x)",
        ),
        (
            "b = multibroadcast[out_lens={5,2,3,4}](x); y = exp(b)",
            "e = exp(x); y = multibroadcast[out_lens={5,2,3,4}](e)",
        ),
        (
            "i = @literal{-3, -1} -> i64[2]; y = gather[axis=2](x, i)",
            "y = slice[axes={2}, starts={1}, ends={4}, steps={2}](x)",
        ),
        ("c = @literal{1} -> f32[2,3,4]; m = mul(c, x); y = neg(m)", "y = neg(x)"),
        ("c = @literal{2} -> f32[2,3,4]; y = pow(x, c)", "y = mul(x, x)"),
        (
            "a = convert[target_type=f64](x); y = convert[target_type=f16](a)",
            "y = convert[target_type=f16](x)",
        ),
        ("c = @literal{3} -> f32[2,3,4]; y = pow(x, c)", "s = mul(x, x); y = mul(s, x)"),
        ("y = reduce_sum[axes={-1,0}](x)", "y = reduce_sum[axes={0,2}](x)"),
    ],
)
def test_simplifies(before, expected):
    assert_rewrites(["simplify"], program(before), program(expected))


@pytest.mark.parametrize(
    "source",
    [
        "a = convert[target_type=f16](x); y = convert[target_type=f32](a)",
        "i = @param:i -> i16[4]; a = convert[target_type=f32](i); y = convert[target_type=i8](a)",
        "i = @param:i -> i32[4]; a = convert[target_type=f32](i); y = convert[target_type=f64](a)",
        "c = @literal{0} -> f32[]; z = multibroadcast[out_lens={2,3,4}](c); y = sub(z, x)",
        "c = @literal{0} -> f32[]; z = multibroadcast[out_lens={2,3,4}](c); y = mul(z, x)",
        "b = multibroadcast[out_lens={5,2,3,4}](x); y = reshape[dims={10,12}](b)",
        "i = @literal{0, 1, 3} -> i64[3]; y = gather[axis=2](x, i)",
    ],
)
def test_leaves_alone(source):
    assert_unchanged(["simplify"], program(source))


def test_a_shape_beyond_any_memory_is_refused():
    with pytest.raises(InputError, match=r"limit of 2\^48 elements"):
        Shape("f32", (10**11, 0, 10**11))


def test_constants_fold():
    found = optimized(program("c = @literal{seed=1} -> f32[2,3,4]; s = softmax(c); y = add(x, s)"))
    assert operators(found) == {"@param": 1, "@literal": 1, "add": 1, "@return": 1}


def test_a_broadcast_is_never_materialized():
    found = optimized(
        """
        c = @literal{seed=1} -> f32[8]
        b = multibroadcast[out_lens={50,6,8}](c)
        e = exp(b)
        t = transpose[permutation={2,0,1}](e)
        r = reshape[dims={8,300}](t)"""
    )
    assert [array.size for array in literals(found)] == [8]


def test_a_fold_that_would_grow_too_much_is_left_for_the_device():
    found = parse_text(
        """
        c = @literal{seed=1} -> f32[9000,1]
        r = @literal{seed=2} -> f32[9000]
        a = multibroadcast[out_lens={9000,9000}](c)
        b = multibroadcast[out_lens={9000,9000}](r)
        m = mul(a, b)"""
    )
    found.apply(optimization_passes())
    assert operators(found)["mul"] == 1


def test_views_of_weights_share_their_memory():
    weights = np.arange(24, dtype=np.float32).reshape(4, 6)
    source = Program()
    build = Builder(source.get_main_module())
    x = build.module.add_parameter("x", Shape("f32", (2, 6)))
    build("dot", x, build.transpose(build.literal(weights), [1, 0]))
    (folded,) = literals(optimized(source))
    assert folded.shape == (6, 4) and np.shares_memory(folded, weights)


def test_quantized_weights_stay_quantized():
    source = "w = @literal{seed=1} -> i8[4,4]\ns = @literal{0.5} -> f32[4,4]\n"
    assert operators(optimized(source + "d = dequantizelinear(w, s)"))["dequantizelinear"] == 1


def test_an_index_out_of_range_is_not_a_compile_error():
    found = parse_text("c = @literal{1, 2} -> f32[2]\ni = @literal{7} -> i64[]\ng = gather(c, i)")
    found.apply(optimization_passes())
    assert operators(found)["gather"] == 1


def test_a_constant_condition_chooses_its_branch():
    branches = "".join(f"\nmodule {op}\n{X}y = {op}(x)" for op in ("neg", "abs"))
    source = program("c = @literal{0} -> bool[]; t = if(c, x), [neg, abs]; y = get_tuple_elem(t)")
    assert "abs" in operators(after(["simplify"], source + branches))


@pytest.mark.parametrize(
    "line",
    [
        "y = relu(e)",
        "y = concat[axis=1](e, x, e)",
        "y = pad[pads={0,1,0,0,0,0}, value=2](e)",
        "y = reduce_max[axes={1}](e)",
        "y = reduce_mean[axes={1}](e)",
        "y = reduce_prod[axes={0,1}](e)",
        "t = transpose[permutation={0,2,1}](e); y = dot(t, e)",
        "y = attention(x, e, e)",
        "y = softmax(e)",
        "i = @param:i -> i32[0]; y = gather(x, i)",
        "i = @param:i -> i32[0]; u = @param:u -> f32[0,3,4]; y = scatter(x, i, u)",
        "t = topk[k=0](x); y = get_tuple_elem(t)",
    ],
)
def test_no_kernel_sees_an_empty_tensor(line):
    assert roots(fused(program(f"e = @param:e -> f32[2,0,4]; {line}"))) in ([], ["pointwise"])


def test_fp_to_double_rounds_only_the_results():
    found = parse_text(
        """
        x = @param:x -> f32[2]
        big = @literal{1e10, 1e12} -> f32[2]
        s = add(x, big)
        h = convert[target_type=f16](s)
        w = convert[target_type=f32](h)
        d = sub(w, big)
        t = topk[k=2](d)
        y = get_tuple_elem(t)"""
    )
    found.apply([PASSES["fp_to_double"]()])
    (result,) = found.eval({"x": np.float32([1, 2])})
    assert result.dtype == np.float32 and result.tolist() == [2, 1]


def test_a_division_that_becomes_a_product_keeps_its_origin():
    text = """x = @param:x -> f32[]
        root = @literal{1.5} -> f32[]
        scaled = div(x, root)
        y = erf(scaled)"""
    origins = {x.name: x.origin for x in after(["simplify"], text).get_main_module()}
    assert (origins["mul"], origins["erf"]) == (("line 3",), ("line 4",))

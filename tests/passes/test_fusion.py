"""Reductions, data movement and limits: what becomes one dispatch."""

from dataclasses import dataclass

import numpy as np
import pytest

from dotfuse import Builder, DType, Operator, Program, Shape
from tests.passes.support import fused, mlir_ops, operators, roots, stored_types

X = "x = @param:x -> f32[4,6,8]\ny = @param:y -> f32[4,6,8]\n"
SPREAD = "multibroadcast[out_lens={4,6,8}]"
MATRICES = "a = @param:a -> f32[6,8]\nb = @param:b -> f32[8,8]\n"

ONE_REDUCTION = {
    "softmax": "s = softmax[axis=1](x)",
    "log softmax": "s = logsoftmax[axis=-1](x)",
    "layer norm of a shared sum": "s = add(x, y)\nn = layernorm(s)\n@return(s, n)",
    "rms norm": f"""
        q = mul(x, x)
        m = reduce_mean[axes={{2}}](q)
        r = rsqrt(m)
        f = {SPREAD}(r)
        n = mul(x, f)""",
    "variance by two means": f"""
        m = reduce_mean[axes={{-1}}](x)
        q = mul(x, x)
        mq = reduce_mean[axes={{2}}](q)
        mm = mul(m, m)
        v = sub(mq, mm)
        f = {SPREAD}(v)
        n = mul(x, f)""",
    "squeezed statistics": """
        m = reduce_max[axes={2}](x)
        flat = squeeze[axes={2}](m)
        e = exp(flat)
        f = broadcast[out_lens={4,6,8}](e)
        n = div(x, f)""",
    "group norm": """
        g = reshape[dims={4,2,24}](x)
        n = layernorm(g)
        back = reshape[dims={4,6,8}](n)
        c = @literal{seed=1} -> f32[6]
        scale = broadcast[axis=1, out_lens={4,6,8}](c)
        s = mul(back, scale)
        r = relu(s)""",
    "embeddings": """
        ids = @param:ids -> i64[4,6]
        table = @literal{seed=1} -> f32[20,8]
        e = gather(table, ids)
        s = add(e, x)
        n = layernorm(s)""",
    "transposed result": "n = layernorm(x)\nt = transpose[permutation={1,0,2}](n)",
}


@pytest.mark.parametrize("name", ONE_REDUCTION)
def test_a_norm_is_one_mlir_op(name):
    (root,) = roots(fused(X + ONE_REDUCTION[name]))
    assert root.startswith("reduce_")


def test_reductions_over_different_axes_stay_apart():
    assert len(roots(fused(X + "s = softmax[axis=1](x)\nn = layernorm(s)"))) == 2


def test_one_very_long_row_does_not_hold_back_the_arithmetic_after_it():
    program = fused("x = @param:x -> f32[1,300000]\ns = layernorm(x)")
    assert roots(program) == ["reduce_mean", "reduce_mean", "pointwise"]


@pytest.mark.parametrize("kind", ["sum", "mean", "max"])
def test_a_few_long_rows_are_reduced_in_parts(kind):
    first, second = mlir_ops(
        fused(f"x = @param:x -> f32[3,2,700,131]\nr = reduce_{kind}[axes={{0,2,3}}](x)")
    )
    assert (first.shape.elements, second.shape.elements) == (700, 2)


def test_the_lowest_and_highest_of_a_norms_result_are_one_mlir_op():
    extremes = "a = reduce_min[axes={0,1,2}](n)\nb = reduce_max[axes={0,1,2}](n)\nd = sub(b, a)"
    assert len(roots(fused(X + "n = layernorm(x)\n" + extremes))) == 2


def test_a_dot_does_not_store_the_square_that_a_norm_sums():
    norm = ONE_REDUCTION["rms norm"].replace("4,6,8", "6,8").replace("{2}", "{1}")
    dot, _ = mlir_ops(fused(MATRICES + "x = dot(a, b)" + norm))
    assert dot.shape == Shape("f32", (6, 8))


def test_a_narrow_value_is_stored_before_it_is_widened():
    source = MATRICES.replace("f32", "f16") + "d = dot(a, b)\nr = relu(d)\nn = layernorm(r)"
    assert stored_types(fused(source)) == {DType.F16}


def test_movement_and_arithmetic_are_one_mlir_op():
    program = fused(
        X
        + """
        n = neg(x)
        c = concat[axis=2](n, y)
        p = pad[pads={0,1,0,0,0,2}, value=3](c)
        i = @param:i -> i32[5]
        g = gather[axis=1](p, i)
        t = transpose[permutation={2,0,1}](g)
        r = relu(t)"""
    )
    assert roots(program) == ["pointwise"]


def test_a_reshape_needs_no_dispatch():
    assert not roots(fused(X + "r = flatten(x)"))


def test_a_returned_transpose_joins_its_producer():
    assert roots(fused(MATRICES + "d = dot(a, b)\nt = transpose[permutation={1,0}](d)")) == ["dot"]


def test_a_strided_operand_is_read_in_place():
    source = """
        s = slice[axes={0}, starts={0}, ends={8}, steps={2}](b)
        t = transpose[permutation={1,0}](s)
        d = dot(a, t)"""
    assert roots(fused(MATRICES + source)) == ["dot"]


def test_an_operand_with_no_packed_axis_is_copied_first():
    source = "s = slice[axes={1}, starts={0}, ends={8}, steps={2}](b)\nd = dot(a, s)"
    assert roots(fused(MATRICES + source)) == ["pointwise", "dot"]


def test_a_pooling_reads_through_a_pad():
    source = """
        p = pad[pads={0,1,0,0,2,0}, value=0.25](x)
        m = pooling[mode=max, lengths={3}, channels_last=true](p)"""
    assert roots(fused(X + source)) == ["pooling"]


def test_other_operators_stand_alone():
    source = "n = neg(x)\nt = topk[k=2, axis=1](n)\nv = get_tuple_elem(t)\ni = argmax(v)"
    assert roots(fused(X + source)) == ["pointwise", "topk", "argmax"]


@dataclass(frozen=True)
class Cube(Operator, name="test_fusion_cube"):
    def infer(self, x):
        return x

    def compute(self, x):
        return x**3


def test_a_users_operator_is_neither_folded_nor_fused():
    source = "c = @literal{seed=1} -> f32[4,6,8]\nu = test_fusion_cube(c)\ns = add(u, x)"
    assert roots(fused(X + source)) == ["test_fusion_cube", "pointwise"]


def test_branches_are_fused_too():
    program = fused(
        MATRICES
        + """
        c = @param:c -> bool[]
        t = if(c, a, b), [yes, no]
        y = get_tuple_elem(t)
        module yes
        a = @param:a -> f32[6,8]
        b = @param:b -> f32[8,8]
        d = dot(a, b)
        r = relu(d)
        module no
        a = @param:a -> f32[6,8]
        b = @param:b -> f32[8,8]
        s = softmax(a)"""
    )
    assert [operators(module)["mlir_op"] for module in program.modules if not module.bypass] == [
        *(0, 1, 1)
    ]


def test_fusing_twice_changes_nothing():
    once = fused(X + ONE_REDUCTION["embeddings"])
    assert operators(mlir_ops(fused(once))[0].modules[0]) == operators(mlir_ops(once)[0].modules[0])


def many(count, combine):
    program = Program()
    build = Builder(program.get_main_module())
    values = [build.module.add_parameter(f"p{i}", Shape("f32", (4, 4))) for i in range(count)]
    build.module.add_return(combine(build, values))
    return program


def total(build, first, values):
    for value in values:
        first = build("add", first, value)
    return [first]


@pytest.mark.parametrize(
    "combine",
    [
        lambda build, xs: [build("concat", *xs * 5)],
        lambda build, xs: total(build, xs[0], xs),
        lambda build, xs: total(build, build("dot", xs[0], xs[1]), xs),
        lambda build, xs: total(build, build("softmax", xs[0]), xs),
        lambda build, xs: [build("add", d, x) for d in [build("dot", *xs[:2])] for x in xs],
    ],
    ids=["concat", "sum", "epilogue", "reduction", "results"],
)
def test_many_tensors_are_split_within_the_limit(combine):
    assert 1 < len(mlir_ops(fused(many(60, combine)))) < 60


def test_a_chain_of_stencils_is_not_recomputed_exponentially():
    def smooth(build, values):
        (x,) = values
        for _ in range(20):
            wide = build("pad", x, pads=[0, 1, 0, 1])
            sides = (build("slice", wide, axes=[1], starts=[i], ends=[i + 4]) for i in (0, 2))
            x = build.elementwise("mul", build("add", *sides), np.float32(0.5))
        return [x]

    assert max(operators(op.modules[0])["add"] for op in mlir_ops(fused(many(1, smooth)))) <= 3

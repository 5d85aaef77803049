"""Near ties in the reference excuse the elements that they explain, and no others."""

import numpy as np
import pytest

import dotfuse as df
from tests.tools.support import Plant, Target, verify_outputs

NEAR = 1 + 2e-7
SCORES = np.array([[1, 3, 2, 3 * NEAR, 0], [5, 1, 4.99, 0, 2]], np.float32)
pytestmark = pytest.mark.filterwarnings("ignore:.*generated")


def excused(text, x, got, **options):
    """How many elements are excused if `y` is `got`, or None if that fails. `s` equals `x`."""
    x = np.asarray(x, np.float32)
    program = df.parse_text(f"x = @param:x -> {df.Shape.of(x)}\nn = neg(x)\ns = neg(n)\n{text}")
    [want] = program.eval({"x": x})
    got = np.asarray(got).astype(want.dtype).reshape(want.shape)
    result = verify_outputs(program, {"x": x}, got, **options)
    return result.outputs[0].excused if result.passed else None


@pytest.mark.parametrize(
    "text",
    [
        "y = argmax[axis=1](s)",
        "y = argmin[axis=-1](n)",
        "t = transpose[permutation={1,0}](s)\ny = argmax[axis=0](t)",
        "i = argmax[axis=1](s)\nr = reshape[dims={2}](i)\ny = convert[target_type=i32](r)",
    ],
)
def test_an_index_may_be_only_that_of_a_tied_score(text):
    assert excused(text, SCORES, [3, 0]) == 0
    assert excused(text, SCORES, [1, 0]) == 1
    for wrong in ([2, 0], [3, 2], [1, 2], [5, 0], [-2, 0]):
        assert excused(text, SCORES, wrong) is None


def test_a_top_k_may_swap_tied_indices_but_not_repeat_one():
    text = "t = topk[k=3,axis=1](s)\ny = get_tuple_elem[index=1](t)"
    assert excused(text, SCORES, [[1, 3, 2], [0, 2, 4]]) == 2
    assert excused(text, SCORES, [[1, 1, 2], [0, 2, 4]]) is None
    assert excused(text, SCORES, [[3, 1, 2], [2, 0, 4]]) is None


def test_what_is_near_follows_the_precision_and_the_users_tolerances():
    text = "y = argmax[axis=1](s)"
    assert excused(text, SCORES, [3, 2], precision=df.Precision(bf16=True)) == 1
    assert excused(text, SCORES, [3, 2], atol=0.1) == 1
    assert excused(text, SCORES, [1, 0], atol=0, rtol=0) is None


@pytest.mark.parametrize(("flag", "gap"), [("fp16", 0.02), ("bf16", 0.15), ("int8", 0.3)])
def test_a_tie_is_no_wider_than_the_precision_really_makes_it(flag, gap):
    """The products are nearly exact at any precision, though a guess at their rounding grows."""
    identity = ",".join(map(str, np.eye(32).flat))
    lines = ["v0 = @param:x -> f32[2,32]", f"w = @literal{{{identity}}} -> f32[32,32]"]
    lines += [f"v{n + 1} = dot(v{n}, w)" for n in range(16)]
    masked = [f"m = @literal{{{'0,' * 63}-1e9}} -> f32[2,32]", "s = add(v16, m)"]
    program = df.parse_text("\n".join([*lines, *masked, "y = argmax[axis=1](s)"]))
    x = np.random.default_rng(0).uniform(1, 1.5, (2, 32)).astype(np.float32)
    x[:, :3] = 2.1, 2.1 - gap / 50, 2.1 - gap
    precision = df.Precision(**{flag: True}, calibration={"x": x})
    assert verify_outputs(program, {"x": x}, [[0], [1]], precision=precision).passed
    assert not verify_outputs(program, {"x": x}, [[0], [2]], precision=precision).passed


def test_a_mask_makes_no_ties():
    assert excused("y = argmax[axis=0](s)", [-1e9, -1e9, -1e9, 1, 2], [3]) is None


def test_equal_inputs_are_no_near_tie():
    assert excused("y = argmax[axis=0](x)", [2, 0.3, 2], [2]) is None
    assert excused("y = floor(x)", [3, 0.3], [2, 0]) is None


TWO = "two = @literal{2} -> f32[3]\n"


@pytest.mark.parametrize(
    ("text", "x", "tie", "wrong"),
    [
        (f"{TWO}y = greater(s, two)", [2 * NEAR, 2.1, 1], [0, 1, 0], [1, 0, 0]),
        (f"{TWO}y = equal(s, two)", [2 * NEAR, 2.1, 1], [1, 0, 0], [0, 1, 0]),
        (f"{TWO}g = less(s, two)\ny = not(g)", [2 * NEAR, 2.1, 1], [0, 1, 0], [1, 1, 1]),
        (f"{TWO}y = quantizelinear(s, two)", [5 * NEAR, 7.5, 1.5], [2, 4, 1], [3, 3, 1]),
        (f"{TWO}y = quantizelinear(s, two)", [5 * NEAR, 7.5, 1.5], [2, 4, 1], [4, 4, 1]),
        (
            f"{TWO}q = quantizelinear(s, two)\ny = dequantizelinear(q, two)",
            *([5 * NEAR, 7.5, 1.5], [4, 8, 2], [2, 8, 2]),
        ),
        ("y = convert[target_type=i32](s)", [3, 4.5], [2, 4], [3, 5]),
        ("y = convert[target_type=f8e4m3fn](s)", [17 * NEAR, 1], [16, 1], [22, 1]),
        ("y = floor(s)", [3, 4.5], [2, 4], [4, 4]),
        (f"{TWO}g = greater(s, two)\ny = where(g, s, n)", [2, 3, 1], [2, 3, -1], [-2, -3, -1]),
        (
            f"{TWO}g = greater(s, two)\ni = convert[target_type=i32](g)\n"
            "y = reduce_sum[axes={0}](i)",
            *([2, 3, 1], [2], [3]),
        ),
        (
            "i = argmax[axis=1](s)\nl = @literal{70, 10, 30, 90, 50} -> i64[5]\ny = gather(l, i)",
            *(SCORES, [10, 70], [90, 30]),
        ),
        (
            "i = argmax[axis=1](s)\nl = @literal{3} -> i64[2,1]\ny = mod(i, l)",
            *(SCORES, [1, 0], [0, 2]),
        ),
        (
            "y = pointwise(s), [inner]\nmodule inner\nx = @param:x -> f32[]\ny = ceil(x)",
            *([3, 4.5], [4, 5], [3, 4]),
        ),
        (
            "c = @literal{1} -> bool[]\nt = if(c, s), [a, b]\ny = get_tuple_elem(t)\n"
            "module a\nx = @param:x -> f32[2]\ny = ceil(x)\n"
            "module b\nx = @param:x -> f32[2]\ny = abs(x)",
            *([3, 4.5], [4, 5], [3, 4]),
        ),
        (
            "c = @literal{1} -> bool[]\nt = loop[carried=1](c, s), [a]\ny = get_tuple_elem(t)\n"
            "module a\nx = @param:x -> f32[2]\ny = ceil(x)\nc = @literal{0} -> bool[]\n"
            "@return(c, y)",
            *([3, 4.5], [4, 5], [3, 4]),
        ),
    ],
)
def test_a_tie_is_followed_to_the_output(text, x, tie, wrong):
    assert excused(text, x, tie) == 1
    assert excused(text, x, wrong) is None


def test_ties_do_not_explain_a_shift_of_every_integer():
    x = np.arange(128) + 1e6
    assert excused("y = convert[target_type=i64](s)", x, x + 1) is None


def test_integers_stay_exact_through_a_float():
    text = "i = @param:i -> i64[3]\nf = convert[target_type=f32](i)\nconvert[target_type=i64](f)"
    program = df.parse_text(text.replace("\nconvert", "\ny = convert"))
    ids = np.array([29999, 30001, 7])
    assert not verify_outputs(program, {"i": ids}, ids - [1, 0, 0]).passed


DECISIONS = """
    x = @param:x -> f32[512,64]
    w = @literal{seed=1} -> f32[64,96]
    scale = @literal{0.1} -> f32[512,96]
    z = dot(x, w) from "z"
    best = argmax[axis=1](z) from "best"
    top = topk[k=8,axis=1](z) from "top"
    ranks = get_tuple_elem[index=1](top)
    above = greater(z, scale) from "above"
    whole = convert[target_type=i32](z) from "whole"
    @return(best, ranks, above, whole)"""


@pytest.mark.parametrize("mode", ["per_instruction", "reduce", "bisect"])
@pytest.mark.parametrize("flag", ["fp16", "bf16", "int8"])
def test_the_ties_of_a_lower_precision_are_counted_and_raise_no_alarm(flag, mode):
    result = df.verify(
        df.parse_text(DECISIONS), Target(), mode=mode, precision=df.Precision(**{flag: True})
    )
    assert result.passed, str(result)
    count = result.outputs[1].excused
    assert f"{count} of 4096 values differ by a near tie" in str(result)
    assert result.to_json()["checks"][0]["outputs"][1]["excused"] == count > 0


@pytest.mark.parametrize("node", ["best", "whole"])
def test_bisect_tells_a_fault_from_the_ties_before_it(node):
    half = df.Precision(fp16=True)
    result = df.verify(
        df.parse_text(DECISIONS), Target((Plant(node),)), mode="bisect", precision=half
    )
    assert result.fault.instruction.origin == (node,)


def test_the_ties_of_compiled_code_raise_no_alarm(target):
    result = df.verify(df.parse_text(DECISIONS), target, precision=df.Precision(fp16=True))
    assert result.passed, str(result)
    assert any(output.excused for output in result.outputs)

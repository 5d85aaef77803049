"""Wrong outputs that a norm over the whole output would pass, and right ones that must pass."""

import numpy as np
import pytest

import dotfuse as df
from tests.tools.support import Target, verify_outputs

PRECISIONS = ("f32", "fp16", "bf16", "int8")
pytestmark = pytest.mark.filterwarnings("ignore:.*generated")


def check(got, want, precision="f32", **options):
    """Verifies a target that gives `got` for a program that returns its input."""
    program = df.parse_text(f"x = @param:x -> {df.Shape.of(want)}\ny = identity(x)")
    flags = df.Precision(**({} if precision == "f32" else {precision: True}))
    return verify_outputs(program, {"x": want}, got.astype(want.dtype), precision=flags, **options)


def normal(count, seed=0):
    return np.random.default_rng(seed).standard_normal(count, np.float32)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_token_ids_that_are_off_by_one(precision):
    ids = np.random.default_rng(0).integers(1000, 30000, 128)
    assert check(ids, ids, precision).passed
    assert "128 of 128 value(s) differ" in str(check(ids + 1, ids, precision))
    assert not check(ids + (np.arange(128) == 77), ids, precision).passed


@pytest.mark.parametrize(
    ("dtype", "value"), [("i64", 2**62), ("u64", 2**64 - 2), ("u8", 200), ("i4", 6), ("bool", 0)]
)
def test_one_wrong_integer_or_bool_among_many(dtype, value):
    want = np.full(4096, value, df.DType.of(dtype).numpy)
    got = want.copy()
    got[4000] = value + 1
    assert "at [4000]" in str(check(got, want, "int8"))


def test_only_a_given_atol_lets_integers_differ():
    ids = np.arange(20000, 20128)
    assert check(ids + 1, ids, atol=1).passed
    assert not check(ids + 2, ids, atol=1).passed
    assert not check(ids + 1, ids, atol=0.01, rtol=0.1, rel_tol=1, rms_tol=1).passed


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    "large",
    [[-1e9], [-1e4] * 600, [-3e38] * 990, [1e30, -1e9], [500], 10.0 ** np.arange(1, 12)],
    ids=["a mask", "mostly masks", "nearly all masks", "two sizes", "an outlier", "a ladder"],
)
def test_no_large_value_hides_the_rest(large, precision):
    rest = normal(1000 - len(large))
    want, got = (np.concatenate([large, x]).astype(np.float32) for x in (rest, -rest))
    assert not check(got, want, precision).passed
    assert check(want * (1 + 1e-5 * normal(1000, 1)), want, precision).passed


def test_the_relative_error_is_that_of_the_values_beside_a_mask():
    want = np.append(normal(999), np.float32(-1e9))
    [output] = check(np.append(want[:-1] * 1.03, -1e9), want, "fp16").outputs
    assert output.relative_error == pytest.approx(0.03, rel=1e-3)
    assert output.problems[0].startswith("among the 999 values up to ")


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize(
    ("precision", "size", "wrong", "noise"), [("f32", 1 << 20, 1, 1e-6), ("fp16", 32768, 16, 2e-3)]
)
def test_a_few_wrong_values_among_many(precision, size, wrong, noise, scale):
    want = (1 + 0.1 * normal(size)) * np.float32(scale)
    got = want + noise * scale * normal(size, 1)
    assert check(got, want, precision).passed
    got[-wrong:] += scale
    assert f"{wrong} of {size} value(s) are outside their bound" in str(check(got, want, precision))


def test_the_rounding_of_large_sums_passes_where_they_cancel():
    want = 1000 * normal(1 << 16)
    got = want + normal(1 << 16, 1)
    assert check(got, want, "fp16").passed
    assert not check(got, want, "fp16", atol=0.04).passed


@pytest.mark.parametrize(("precision", "spread"), [("f32", 6e-3), ("fp16", 0.17)])
def test_a_fault_that_spreads_over_every_element_is_not_taken_for_rounding(precision, spread):
    want = normal(4096) - 10
    [output] = check(want + spread * normal(4096, 1), want, precision).outputs
    assert "outside their bound" in output.problems[0]
    assert not any("relative error" in problem for problem in output.problems)


def test_the_rounding_of_an_ill_conditioned_program_passes():
    text = "x = @param:x -> f32[4096]\nc = @literal{1e5} -> f32[4096]\ns = add(x, c)\ny = sub(s, c)"
    x = 10 * normal(4096)
    result = verify_outputs(df.parse_text(text), {"x": x}, x)
    assert result.passed and "no further than this precision moves the reference" in str(result)


def test_the_users_tolerances_govern_each_element():
    want = np.ones(1 << 16, np.float32)
    got = want + 0.1 * (np.arange(want.size) == 5)
    assert not check(got, want).passed
    for loose in ({"atol": 0.2}, {"rtol": 0.2}, {"rel_tol": 0.2}):
        assert check(got, want, **loose).passed
    assert not check(got, want, atol=0.2, rms_tol=1e-9).passed
    assert not check(got, want, atol=0.05, rel_tol=0.2).passed
    assert not check(want + 1e-5, want, atol=0, rtol=1e-6).passed


def test_an_error_that_quantization_itself_makes_is_no_fault():
    program = df.parse_text("""
        x = @param:x -> f32[1024,32]
        w = @literal{seed=1} -> f32[32,32]
        y = dot(x, w)""")
    inputs = df.generate_inputs(program)
    int8 = df.Precision(int8=True, calibration=[{"x": inputs["x"].copy()}])
    inputs["x"][7] *= 3  # Beyond the calibrated range.
    result = df.verify(program, "ref", inputs, precision=int8)
    assert result.passed and result.outputs[0].largest_difference > 3
    assert "no further than this precision moves the reference" in str(result)
    assert not df.verify(program, "ref", inputs, precision=int8, atol=1).passed


def test_the_precisions_error_in_a_large_value_hides_nothing():
    program = df.parse_text("x = @param:x -> f32[1000]\ny = mul(x, x)")
    x, bf16 = np.append(normal(999) / 2, np.float32(60.3)), df.Precision(bf16=True)
    got = np.append(-(x[:-1] ** 2), x[-1] ** 2)
    assert df.verify(program, "ref", {"x": x}, precision=bf16).passed
    assert not verify_outputs(program, {"x": x}, got, precision=bf16).passed


def test_an_unstable_row_excuses_no_other():
    program = df.parse_text("x = @param:x -> f16[64,64]\ns = mul(x, x)\ny = sin(s)")
    x = 2 + normal(64 * 64).reshape(64, 64) / 4
    x[5] *= 8  # Here one rounding of the square moves the sine by tenths.
    inputs = {"x": x.astype(np.float16)}
    for row, passes in ((5, True), (6, False)):
        [got] = program.eval(inputs)
        got[row, -4:] += 0.2
        assert verify_outputs(program, inputs, got).passed == passes


def test_an_unstable_element_excuses_no_other():
    program = df.parse_text("x = @param:x -> f32[4096]\ns = mul(x, x)\ny = sin(s)")
    inputs = {"x": np.append(normal(4095), np.float32(300))}
    for place, passes in ((-1, True), (0, False)):
        [got] = program.eval(inputs)
        got[place] += 0.01
        assert verify_outputs(program, inputs, got).passed == passes


def test_the_precision_does_not_excuse_a_difference_from_saved_outputs():
    program = df.parse_text("x = @param:x -> f32[32768]\ny = exp(x)")
    [saved] = program.eval(df.generate_inputs(program))
    saved[:4] += 1
    assert not df.verify(program, "ref", precision=df.Precision(fp16=True), against={"y": saved})


@pytest.mark.parametrize("mode", ["whole", "per_instruction", "reduce", "bisect"])
@pytest.mark.parametrize("value", [-1, 0], ids=["NaN", "infinity"])
def test_an_output_with_no_finite_value_fails_and_asks_for_inputs(value, mode):
    program = df.parse_text("x = @param:x -> f32[8]\ny = log(x)\nz = neg(y)\n@return(x, z)")
    result = df.verify(program, Target(), {"x": np.full(8, value, np.float32)}, mode=mode)
    assert [output.passed for output in result.outputs] == [True, False]
    assert "nothing was compared; give real inputs" in str(result)
    assert result.fault is None and all(part.passed for part in result.checks[1:])

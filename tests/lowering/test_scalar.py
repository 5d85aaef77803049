"""The scalar emitter against the reference, element by element, special values included."""

import numpy as np
import pytest

from dotfuse import DType, ShapeError, compile
from dotfuse.dialects.ops.elementwise import TABLE
from tests.support import Cases, slow

ALL_TYPES = [dtype for dtype in DType if dtype is not DType.TUPLE]
SIZES = [0, 1e-30, 1e-7, 1e-3, 0.1, 0.3, 0.5, 0.75, 0.999, 1, 1.001, 1.5, 2, 2.5, 3, 4.2, 5, 7.3]
SIZES += [10, 20.5, 63, 87, 89, 127.5, 255.5, 300, 464, 1e4, 65520, 2**31, 3e9, 2**63, 1e30, np.inf]


def awkward(dtype):
    """Values at the edges of a type and of the functions' domains."""
    if dtype is DType.BOOL:
        return np.array([False, True])
    if dtype.is_float:
        with np.errstate(all="ignore"):
            return np.array([*SIZES, *np.negative(SIZES), -0.0, np.nan]).astype(dtype.numpy)
    lowest, highest = dtype.limits
    numbers = [lowest, lowest + 1, highest - 1, highest, -100, -7, -3, -2, -1, 0, 1, 2, 3, 4, 7]
    numbers += [8, 12, 16, 31, 32, 49, 63, 64, 100, 2**24 + 1, 2**40 + 3]
    fitting = [number for number in numbers if lowest <= number <= highest]
    return np.array(fitting, np.uint64 if dtype.is_unsigned else np.int64).astype(dtype.numpy)


def operands(cases, dtype):
    """Every pair of awkward values, and a third operand."""
    a, b = (grid.ravel() for grid in np.meshgrid(awkward(dtype), awkward(dtype)))
    return [cases.given(x) for x in (a, b, np.roll(b, 5))]


def check_each_element(cases, target, *, exact=False, **options):
    program, faults = cases.program, []
    results = compile(program, target, **options).run(cases.inputs)
    for name, got, want in zip(
        program.get_output_names(), results, program.eval(cases.inputs), strict=True
    ):
        dtype = DType.of(want.dtype)
        if dtype.is_float:
            got, want = got.astype(np.float64), want.astype(np.float64)
            rtol, atol = (0, 0) if exact else tolerance(name, dtype)
            with np.errstate(all="ignore"):
                wrong = ~np.isclose(got, want, rtol, atol, equal_nan=True)
        else:
            wrong = got != want
        if wrong.any():
            at = np.flatnonzero(wrong)[:4]
            given = [x.flat[at] for x in cases.inputs.values() if x.shape == want.shape][:2]
            faults.append(f"{name} of {given}: {got.flat[at]}, not {want.flat[at]}")
    assert not faults, "\n".join(faults)


def tolerance(name, dtype):
    """Relative and absolute. A GPU flushes what is below the smallest normal number."""
    if dtype is DType.F64:
        return 1e-12, 1e-300
    if dtype is DType.F32:
        return 2e-5 if "pow" in name or "exp" in name or "h" in name else 2e-6, 2e-38
    return {DType.F16: 1e-3, DType.BF16: 8e-3}.get(dtype, 0), 2e-38


QUICK = [DType.F32]
COMPUTED = [dtype for dtype in ALL_TYPES if dtype is not DType.F8E8M0]


@pytest.mark.parametrize("dtype", [x if x in QUICK else slow(x) for x in COMPUTED], ids=str)
@pytest.mark.ci
def test_every_row_of_the_table(target, dtype):
    cases = Cases()
    inputs = operands(cases, dtype)
    for name, row in TABLE.items():
        # Large integers are out of the range in which an f32 function's last bit does not count.
        if not (row.transcendental and dtype.is_integer):
            try:
                cases.add(name, cases.build(name, *inputs[: row.arity]))
            except ShapeError:
                continue
    check_each_element(cases, target, portable=True)


@pytest.mark.slow
def test_transcendental_functions_of_integers_truncate(target):
    cases = Cases()
    x = cases.given(np.array([-12, -5, -2, -1, 0, 1, 2, 3, 4, 8, 9, 12], np.int32))
    for name, row in TABLE.items():
        if row.transcendental:
            cases.add(name, cases.build(name, x))
    check_each_element(cases, target, portable=True)


@pytest.mark.parametrize("sources", [[DType.F32], slow(ALL_TYPES)], ids=["some", "all"])
def test_conversions_are_exact(target, sources):
    cases = Cases()
    for source in sources:
        x = cases.given(awkward(source))
        for wanted in ALL_TYPES:
            cases.add(f"{source} to {wanted}", cases.build.convert(x, wanted))
    check_each_element(cases, target, exact=True, portable=True)


@pytest.mark.slow
def test_every_narrow_float_and_every_tie_between_two(target):
    cases = Cases()
    for dtype in filter(lambda dtype: dtype.is_narrow_float, ALL_TYPES):
        codes = np.arange(2**dtype.bits).astype(f"u{dtype.size}").view(dtype.numpy)
        with np.errstate(all="ignore"):
            values = codes.astype(np.float32)
            normal = ~(np.abs(values) < 2e-38) | (values == 0)
            ties = (values[:-1] / 2 + values[1:] / 2)[normal[:-1]]
        cases.add(f"from {dtype}", cases.build.convert(cases.given(codes[normal]), DType.F32))
        near = np.concatenate([ties, np.nextafter(ties, 0), ties * np.float32(1.0000002)])
        cases.add(f"to {dtype}", cases.build.convert(cases.given(near), dtype))
    check_each_element(cases, target, exact=True, portable=True)


def test_operators_with_attributes(target):
    cases = Cases()
    build, x = cases.build, cases.given(awkward(DType.F32))
    scale = build.splat(0.5, x)
    cases.add("leaky_relu", build("leaky_relu", x, alpha=0.25))
    cases.add("on integers", build("leaky_relu", cases.given(awkward(DType.I16)), alpha=0.25))
    cases.add("where", build("where", build.elementwise("less", x, 1), x, scale))
    finite = cases.given(awkward(DType.F32)[:-1])
    cases.add("bit_cast", build("bit_cast", finite, target_type="u32"))
    for dtype in (DType.I8, DType.U8, DType.I4, DType.U16, DType.I32, DType.F8E4M3FN):
        point = cases.given(np.full(x.shape.lens, 3).astype(dtype.numpy))
        cases.add(f"quantize {dtype}", build("quantizelinear", x, scale, point))
        codes = cases.given(np.resize(awkward(dtype), x.shape.lens))
        cases.add(f"dequantize {dtype}", build("dequantizelinear", codes, scale, point))
    check_each_element(cases, target, portable=True)


def test_constant_exponents(target):
    cases = Cases()
    x = cases.given(awkward(DType.F32))
    for exponent in (0, 2, 3, 5, -1, 2.5):
        cases.add(f"pow {exponent}", cases.build.elementwise("pow", x, exponent))
    check_each_element(cases, target, portable=True)


@pytest.mark.parametrize("portable", [False, True], ids=["scheduled", "portable"])
def test_a_rounding_is_kept_when_the_value_is_converted_back(target, portable):
    """In one to four lanes, and read by arithmetic, a comparison, a reduction and a dot."""
    cases = Cases()
    build, numbers = cases.build, [2049, 0.1, 2**24 + 1, -(2**30) - 3, 1e-9, 65520, -1000.3, np.nan]

    def through(x, middle):
        return build.convert(build.convert(x, DType.of(middle)), x.shape.dtype)

    for outer, middle, count in [
        *(("f32", "f16", count) for count in (8, 6, 3, 1)),
        *(("f64", "f32", 8), ("f64", "f16", 8), ("i32", "f32", 4), ("f32", "i32", 4)),
    ]:
        x = cases.given(np.array(numbers[:count]).astype(DType.of(outer).numpy))
        cases.add(f"{outer} through {middle}", build("sub", x, through(x, middle)))
    large = cases.given(np.int64([2**53 + 1, -(2**60) - 1]))
    cases.add("i64 through f64", through(large, "f64"))
    x, y, z = (cases.given(np.float32([[2049, 2051, 0.5, 4097]] * 4)) for _ in range(3))
    cases.add("compared", build("equal", through(x, "f16"), x))
    cases.add("summed", build("reduce_sum", through(y, "f16"), axes=[1]))
    ones = cases.given(np.ones((4, 4), np.float32))
    cases.add("around a dot", through(build("dot", through(z, "f16"), ones), "f16"))
    check_each_element(cases, target, exact=True, portable=portable)

"""Top-k, scatter and prefix sums, whose results must equal the reference's to the bit."""

from dataclasses import replace

import numpy as np
import pytest

from dotfuse import DType, parse_text
from dotfuse.pipelines.compiler import compile, lower
from dotfuse.runtime.timing import dispatches, kernel_times
from tests.support import Cases, require, slow

REDUCTIONS = ("none", "add", "mul", "min", "max")
TYPES = [dtype for dtype in DType if dtype not in (DType.TUPLE, DType.F8E8M0)]


def awkward(dtype, *lens, seed=0):
    """Many ties, and the values at which an order is easily got wrong."""
    dtype, random = DType.of(dtype), np.random.default_rng(seed)
    lowest, highest = dtype.limits
    if dtype.is_float:
        special = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, lowest, highest]
        pool = np.concatenate([special, random.normal(size=40)])
    else:
        wide = np.uint64 if dtype is DType.U64 else np.int64
        pool = random.integers(lowest, highest, 40, wide, endpoint=True)
        pool = np.concatenate([np.array([lowest, highest, 0], wide), pool])
    with np.errstate(all="ignore"):
        return random.choice(pool, lens).astype(dtype.numpy)


def normal(*lens):
    return np.random.default_rng(sum(lens)).normal(size=lens).astype(np.float32)


def assert_exact(cases, target, **options):
    """Zeros must agree in sign too. Running twice shows a read of scratch that nothing wrote."""
    program = cases.program
    assert lower(program, target, **options).fallbacks == {}
    executable, wanted = compile(program, target, **options), program.eval(cases.inputs)
    for _ in range(2):
        results = zip(program.get_output_names(), executable.run(cases.inputs), wanted, strict=True)
        for name, got, want in results:
            assert (got.dtype, got.shape) == (want.dtype, want.shape), name
            if DType.of(want.dtype).is_float:
                got, want = (x.astype(np.float64) for x in (got, want))
                np.testing.assert_array_equal(
                    np.signbit(got[want == 0]), np.signbit(want[want == 0]), name
                )
            np.testing.assert_array_equal(got, want, name)


def add_topk(cases, x, k, axis=-1, largest=True):
    value = cases.build("topk", cases.given(x), k=k, axis=axis, largest=largest)
    cases.add(f"top {k} of {x.dtype}{x.shape}", value)


def add_scatter(cases, data, rows, updates, reduction):
    value = cases.build("scatter", *map(cases.given, (data, rows, updates)), reduction=reduction)
    cases.add(f"{reduction} of {len(rows)} into {data.dtype}{data.shape}", value)


def add_scan(cases, x, axis=-1, **attributes):
    value = cases.build("prefix_scan_sum", cases.given(x), axis=axis, **attributes)
    cases.add(f"sums of {x.dtype}{x.shape} {attributes}", value)


def some_rows(count, rows, dtype=np.int64):
    return np.random.default_rng(count).integers(-rows, rows, count).astype(dtype)


def whole_numbers(dtype, *lens):
    """Their sums are exact in any order."""
    return np.random.default_rng(0).integers(-3, 4, lens).astype(DType.of(dtype).numpy)


def test_topk(target):
    cases = Cases()
    add_topk(cases, awkward("f32", 2, 4501), 4501, largest=False)
    add_topk(cases, awkward("f16", 2, 3001), 20)
    add_topk(cases, awkward("u64", 3, 37, 5), 30, axis=1)
    add_topk(cases, np.float32([1e-40, -1e-41, 0, -0.0, 2e-40]), 5)
    assert_exact(cases, target)


def test_scatter(target):
    cases = Cases()
    for rows in (some_rows(300, 50), some_rows(300, 9)):  # They share kernels, but not scratch.
        add_scatter(cases, normal(50, 4), rows, normal(300, 4), "none")
    add_scatter(cases, normal(21, 3), some_rows(300, 21, np.int8), normal(300, 3), "add")
    add_scatter(cases, awkward("bf16", 4, 9), some_rows(7, 4), awkward("bf16", 7, 9), "max")
    assert_exact(cases, target)


@pytest.mark.parametrize(
    "kinds",
    [
        [("f32", "none", 9), ("i32", "add", 9)],
        slow(
            [(x, how, n) for x in ("f16", "u8") for how in ("none", "max") for n in (1, 128, 140)]
        ),
    ],
)
def test_a_few_updates_of_a_large_tensor(target, kinds):
    cases = Cases()
    for dtype, reduction, count in kinds:
        data, updates = awkward(dtype, 700, 6), awkward(dtype, count, 6, seed=1)
        add_scatter(cases, data, some_rows(count, count // 3 + 1), updates, reduction)
    assert_exact(cases, target)


def test_a_scatter_updates_a_temporary_in_place(target):
    program = parse_text("""
        dim n[typical=8]
        x = @param:x -> f32[600,8]
        rows = @param:rows -> i64[n]
        new = @param:new -> f32[n,8]
        y = neg(x)
        z = scatter(y, rows, new)
        @return(z)""")
    executable = compile(program, target)
    for count in (0, 3, 200):
        inputs = {"x": normal(600, 8), "rows": some_rows(count, 40), "new": normal(count, 8)}
        np.testing.assert_array_equal(executable.run(inputs)[0], program.eval(inputs)[0])
    inputs = {**inputs, "rows": inputs["rows"][:3], "new": inputs["new"][:3]}
    assert not kernel_times(executable, inputs, seconds=0, only=lambda name: name == "copy")
    assert len(dispatches(executable, inputs=inputs)) == 2


def test_cores_share_a_scatter_by_rows():
    cases, device = Cases(), replace(require("cpu"), compute_units=3)
    for reduction in ("none", "add"):
        add_scatter(cases, normal(1001, 37), some_rows(2500, 1001), normal(2500, 37), reduction)
    assert_exact(cases, "cpu", device=device)


def test_prefix_sums(target):
    cases = Cases()
    add_scan(cases, awkward("i8", 2, 3001), reverse=True)
    add_scan(cases, whole_numbers("f32", 3, 50, 6), axis=1, exclusive=True)
    add_scan(cases, awkward("f16", 40, 9))
    add_scan(cases, np.float32([-0.0] * 30 + [np.inf, 1, -np.inf, 1]))
    assert_exact(cases, target)


def test_a_computed_index_out_of_range_is_clamped(target):
    cases = Cases()
    for count in (2, 40):
        rows = cases.build(
            "mul", *map(cases.given, np.int64([[1 << 40, -1 << 40] * (count // 2), [1] * count]))
        )
        data, ones = cases.given(np.zeros(3, np.int32)), cases.given(np.ones(count, np.int32))
        cases.add("ones", cases.build("scatter", data, rows, ones, reduction="add"))
    results = compile(cases.program, target).run(cases.inputs)
    assert [list(result) for result in results] == [[1, 0, 1], [20, 0, 20]]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_type(target, dtype):
    cases = Cases()
    add_topk(cases, awkward(dtype, 2, 500), 500, largest=False)
    add_topk(cases, awkward(dtype, 700, 3), 9, axis=0)
    for reduction in REDUCTIONS:
        for count in (9, 70):
            data, updates = awkward(dtype, 30, 12), awkward(dtype, count, 12, seed=1)
            add_scatter(cases, data, some_rows(count, 30), updates, reduction)
    if dtype is not DType.BOOL:
        terms = whole_numbers if dtype.is_float else awkward
        add_scan(cases, terms(dtype, 2, 1100))
        add_scan(cases, awkward(dtype, 9, 16), axis=0, exclusive=True, reverse=True)
    assert_exact(cases, target)


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 2, 7, 8, 9, 33, 224, 225, 1792, 1793, 4097, 40_001, 600_011])
def test_every_length(target, length):
    cases, rows = Cases(), max(1, 5000 // length) + (length < 50_000)
    for k in {1, min(length, 50), -(-length // 3), length}:
        add_topk(cases, normal(rows, length), k)
    add_topk(cases, np.arange(length, dtype=np.int64), min(length, 300))
    add_topk(cases, np.full((length, 2), np.iinfo(np.int32).min, np.int32), min(length, 5), axis=0)
    for reduction in ("none", "add"):
        add_scatter(
            cases, normal(length, 2), some_rows(length, length), normal(length, 2) + 1, reduction
        )
        add_scatter(cases, normal(3), some_rows(length, 3), normal(length), reduction)
    add_scan(cases, awkward("i64", rows, length), exclusive=True)
    add_scan(cases, whole_numbers("f32", length, 3), axis=0, reverse=True)
    assert_exact(cases, target)


@pytest.mark.slow
def test_a_small_device_without_64_bit_types():
    device = require("vulkan")
    types = frozenset(dtype for dtype in device.types if dtype.size < 8)
    device = replace(device, types=types, max_workgroup_threads=24, workgroup_memory=512)
    cases = Cases()
    add_scatter(cases, normal(21, 3), some_rows(300, 21, np.int32), normal(300, 3), "add")
    add_scan(cases, whole_numbers("f32", 5000))
    assert_exact(cases, "vulkan", device=device)

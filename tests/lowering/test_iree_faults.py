"""Programs that IREE gets wrong, or crashes on, unless they are lowered with care."""

import numpy as np
import pytest

import dotfuse as df
from tests.support import Cases, require, slow, slow_on


def split_depths(cases):
    """Convolutions whose taps and channels do not merge into one axis."""
    build = cases.build
    turned = build.transpose(cases.random("f16", 2, 16, 8), [1, 2, 0])
    line = {"padding": [0], "stride": [1], "dilation": [1], "group": 2}
    cases.add(
        "turned weights", build("convolution", cases.random("f16", 7, 16, 32), turned, **line)
    )
    for group in (1, 2):
        for taps in ([5, 3], [3, 5]):
            image = cases.random("f16", 2, 32, *(5 if n == 5 else 34 for n in taps))
            weights = cases.random("f16", 32, 32 // group, *taps)
            cases.add("one output", build("convolution", image, weights, group=group))


def faults():
    cases = Cases()
    build, given = cases.build, cases.given
    bases, exponents = np.float32([-2, 0, 1, np.inf, -2]), np.float32([2, 0, np.inf, 0, 5])
    cases.add("pow at its edges", build("pow", given(bases), given(exponents)))
    up, down = given(np.full(4, 1e10)), given(np.full(4, 1e10))
    cases.add("f64 stays f64", build("sub", build("add", cases.random("f64", 4), up), down))
    cases.add("f64 tanh links", build("tanh", cases.random("f64", 4)))
    cases.add("f32 to i8", build.convert(given(np.float32([-300, -5.5, 5.5, 300])), df.DType.I8))
    negative = given(np.full((32, 64), -100, np.int8))
    cases.add("signed i8 dot", build("quant_dot", negative, cases.random("i8", 64, 32)))
    cases.add("i8 maximum", build("reduce_max", cases.random("i8", 4, 64), axes=[1]))
    cases.add("-inf maximum", build("reduce_max", given(np.full(8, -np.inf, "f4")), axes=[0]))
    cases.add("f16 sums", build("reduce_sum", given(np.full((2, 4096), 0.75, "f2")), axes=[1]))
    cases.add("one-lane division", build("div", *(cases.random("u32", 400) for _ in "ab")))
    keys = build.transpose(cases.random("f32", 2, 3, 7, 9), [0, 1, 3, 2])
    scores = build("dot", cases.random("f32", 2, 3, 5, 9), keys)
    cases.add("turned epilogue", build.transpose(build("exp", scores), [0, 3, 1, 2]))
    block = build("slice", cases.random("f16", 5, 48), axes=[1], starts=[16], ends=[32])
    block = build.reshape(block, [5, 2, 8])
    cases.add("pad of a block", build("pad", block, pads=[0, 0, 0, 3, 0, 8]))
    cases.add("gather from a block", build("gather", block, given([7, 0, 3, 3]), axis=2))
    both, values = cases.random("f16", 3, 17, 3), cases.random("f16", 3, 17, 16)
    cases.add("queries that are the keys", build("attention", both, both, values))
    repeated = [build.broadcast(cases.random("f16", 16, 16), [3, 16, 16]) for _ in "ab"]
    cases.add("both factors repeat", build("relu", build("dot", *repeated)))
    cases.add("some heads repeat", build("attention", *repeated, cases.random("f16", 3, 16, 16)))
    image, weights = cases.random("f16", 3, 6, 18, 3), cases.random("f16", 6, 3, 2, 2)
    window = {"stride": [2, 1], "dilation": [2, 1], "group": 2}
    cases.add("a row is not read", build("convolution", image, weights, **window))
    for depth in (5, 65):
        turned = build.transpose(cases.random("f16", 130, depth), [1, 0])
        cases.add("odd depth", build("relu", build("dot", cases.random("f16", 3, depth), turned)))
    equal_rows = build.broadcast(cases.random("f16", 16), [3, 16])
    cases.add("equal rows", build("dot", equal_rows, cases.random("f16", 16, 16)))
    image, weights = cases.random("f16", 3, 8, 2, 5), cases.random("f16", 20, 8, 1, 1)
    cases.add("one padded tap", build("convolution", image, weights, padding=[1, 2]))
    split_depths(cases)
    rows, a, b = given(np.int32([0, 0, 1])), cases.random("i64", 3), cases.random("i64", 3)
    for data, updates in ((a, b), (b, b)):
        cases.add("shared function", build("scatter", data, rows, updates, reduction="add"))
    for dtype in ("f32", "bf16", "f64", "bool"):
        turned = build.literal(df.generate_argument(df.Shape(dtype, (4, 4))).T)
        cases.add(f"strided {dtype} weights", build("max", cases.random(dtype, 4, 4), turned))
    return cases


@pytest.mark.parametrize("portable", [slow(False), True], ids=["scheduled", "portable"])
@slow_on("cpu")
@pytest.mark.ci
def test_each_is_worked_around(target, portable):
    faults().check(target, portable=portable)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx950", "gfx90a", "gfx942", "gfx1100", "gfx1201"])
def test_each_compiles_for_rocm(arch):
    program = faults().program
    assert (
        df.compile(program, arch=arch, portable=True).get_output_shapes()
        == program.get_output_shapes()
    )


def test_changing_an_array_afterwards_does_not_reach_the_model():
    cases, weights = Cases(), np.ones(100, np.float32)
    cases.add("sum", cases.build("add", cases.given(weights.copy()), cases.build.literal(weights)))
    weights[0] = 2
    executable = df.compile(cases.program, "cpu")
    weights[:] = 7
    assert executable.run(cases.inputs)[0].tolist() == [3] + [2] * 99


def test_code_for_another_subgroup_size_is_not_loaded():
    if require("vulkan").subgroup_size == 64:
        pytest.skip("this device has rdna3's subgroups")
    cases = Cases()
    cases.add("sum", cases.build("reduce_sum", cases.random("f32", 4, 256), axes=[1]))
    with pytest.raises(df.InputError, match="subgroups of 64"):
        df.compile(cases.program, arch="rdna3").run(cases.inputs)


def test_a_long_chain_needs_no_recursion():
    cases = Cases()
    x = cases.random("f16", 4)
    for step in range(1500):
        x = cases.build("abs" if step % 2 else "tanh", x)
    cases.add("chain", x)
    assert df.lower(cases.program, "cpu", portable=True).mlir.count("math.tanh") > 0

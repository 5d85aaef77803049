"""Every primitive by the portable route: run on each device here, and compiled for others."""

import numpy as np
import pytest

from dotfuse import DType, Module, Shape, compile
from dotfuse.dialects.builder import Builder
from tests.support import Cases, slow, slow_on


def views(cases):
    build, x = cases.build, cases.random("f32", 4, 6, 10)
    turned = build.transpose(x, [2, 0, 1])
    cases.add("transpose", turned)
    cases.add("merged after a transpose", build("neg", build.reshape(turned, [40, 6])))
    cases.add("split, then turned", build.transpose(build.reshape(x, [2, 12, 2, 5]), [3, 1, 0, 2]))
    cases.add("slice", build("slice", x, axes=[0, 2], starts=[1, 3], ends=[2, 9]))
    cases.add("step", build("abs", build("step", x, axes=[1, 2], steps=[2, 3])))
    cases.add("reverse", build("reverse", x, axes=[0, 2]))
    cases.add("broadcast", build.broadcast(cases.random("f16", 3, 1), [2, 3, 5]))
    cases.add("of a number", build.splat(2.5, x))
    cases.add("scalar", build("exp", cases.random("f32")))
    cases.add("input", x)
    cases.add("literal", build.literal(np.arange(5, dtype=np.int8)))
    cases.add("bools", build.literal(np.eye(4, dtype=bool)))
    cases.add("rank 9", build.transpose(cases.random("i16", *[2] * 9), range(8, -1, -1)))


def movement(cases):
    build = cases.build
    for dtype in ("f32", "i8", "bf16"):
        x, y = cases.random(dtype, 5, 9), cases.random(dtype, 5, 3)
        cases.add(f"pad {dtype}", build("pad", x, pads=[1, 2, 0, 3], value=-3))
        cases.add(f"concat {dtype}", build("concat", x, y, cases.random(dtype, 5, 0), x, axis=1))
        indices = cases.given(np.array([[0, -1, 3], [-5, 4, 4]]))
        cases.add(f"gather {dtype}", build("gather", x, indices, axis=int(dtype == "i8")))
    x = cases.random("f32", 300, 16)
    cases.add("u8 indices", build("gather", x, cases.given(np.array([255, 128, 0], np.uint8))))
    cases.add("iota", build("iota", length=5, start=-(2**40)))
    cases.add("counted rows", build("gather", x, build("iota", length=7, target_type="i32")))
    cases.add("scalar index", build("gather", x, cases.given(np.int32(-2)), axis=1))
    cases.add(
        "many parts", build("concat", *(cases.random("f32", 2, n) for n in range(40)), axis=1)
    )


def empty_tensors(cases):
    build, none = cases.build, cases.random("f32", 3, 0)
    cases.add("exp", build("exp", none))
    cases.add("sum", build("reduce_sum", none, axes=[1]))
    cases.add("max", build("reduce_max", none, axes=[1]))
    cases.add("pad", build("pad", none, pads=[0, 1, 0, 1], value=2))
    cases.add("dot", build("dot", none, cases.random("f32", 0, 4)))
    cases.add("topk", build("topk", cases.random("f32", 4), k=0))


def dots(cases):
    build = cases.build
    for dtype in ("f32", "f16", "bf16", "f64", "i32", "i8", "u64"):
        a, b = cases.random(dtype, 2, 7, 33), cases.random(dtype, 2, 33, 5)
        cases.add(dtype, build("dot", a, b))
    a, b = cases.random("f32", 16, 24), cases.random("f32", 8, 16)
    cases.add("transposed", build("dot", build.transpose(a, [1, 0]), build.transpose(b, [1, 0])))
    cases.add(
        "shared", build("dot", cases.random("f32", 3, 4, 16), build.broadcast(a, [3, 16, 24]))
    )
    cases.add("equal rows", build("dot", build.broadcast(cases.random("f32", 16), [5, 16]), a))
    cases.add("vector", build("dot", cases.random("f32", 1, 16), a))
    heads = build.reshape(build.elementwise("add", build("dot", b, a), 1), [8, 4, 6])
    cases.add("heads", build.transpose(heads, [1, 0, 2]))


def quantized_dots(cases):
    for left, right in (("i8", "i8"), ("u8", "i8"), ("u8", "u8")):
        a, b = (
            cases.given(
                np.random.default_rng(len(cases.inputs))
                .integers(0, 256, lens)
                .astype(DType.of(t).numpy)
            )
            for t, lens in ((left, (32, 64)), (right, (64, 32)))
        )
        cases.add(f"{left} by {right}", cases.build("quant_dot", a, b))
    a, b = cases.random("f8e4m3fn", 16, 32), cases.random("f8e4m3fn", 32, 16)
    cases.add("fp8", cases.build("quant_dot", a, b))


def convolutions(cases):
    def add(name, dtype, image, weights, op="convolution", **attributes):
        x, w = cases.random(dtype, *image), cases.random(dtype, *weights)
        cases.add(name, cases.build("relu", cases.build(op, x, w, **attributes)))

    add("padded", "f32", (2, 3, 9, 8), (5, 3, 3, 3), padding=[1, 0, 2, 1], stride=[2, 1])
    add("dilated", "f16", (1, 8, 9, 9), (8, 8, 3, 2), dilation=[2, 3])
    add("pointwise", "f32", (1, 8, 7, 7), (4, 8, 1, 1), stride=[2, 2])
    add("one output", "f32", (2, 3, 5, 4), (2, 3, 3, 3), stride=[3, 3], padding=[0, 1, 0, 0])
    add("grouped", "f32", (1, 6, 7, 7), (4, 3, 3, 3), group=2)
    add("depthwise", "f32", (1, 8, 7, 7), (8, 1, 3, 3), group=8, padding=[1, 1])
    add("1-D", "bf16", (2, 4, 17), (3, 4, 5), padding=[2])
    add("3-D", "f32", (1, 2, 5, 6, 4), (3, 2, 2, 3, 2), stride=[1, 2, 1])
    add("i8", "i8", (1, 4, 6, 6), (4, 4, 3, 3), op="quant_convolution", padding=[1, 1])


def pooling(cases):
    def add(name, dtype, lens=(2, 3, 9, 8), **attributes):
        cases.add(name, cases.build("pooling", cases.random(dtype, *lens), **attributes))

    window = {"lengths": [3, 2], "padding": [1, 1, 1, 0], "stride": [2, 2], "ceil_mode": True}
    add("max", "f32", mode="max", **window)
    add("max of i8", "i8", mode="max", lengths=[2, 2], dilations=[2, 1])
    add("average", "f16", **window)
    add("with padding", "f32", count_include_pad=True, **window)
    add("dilated", "f32", (1, 2, 11), lengths=[3], dilations=[2], padding=[2])


def reductions(cases):
    cases.add("4-bit mean", cases.build("reduce_mean", cases.random("i4", 8, 3), axes=[1]))
    build = cases.build
    for dtype, kinds in {
        "f32": ("sum", "mean", "prod", "min"),
        "f16": ("sum",),
        "i8": ("max", "mean"),
        "u32": ("max",),
        "i64": ("min",),
        "bool": ("any", "all"),
    }.items():
        for position, kind in enumerate(kinds):
            x, axes = cases.random(dtype, 3, 4, 65), [[2], [0, 2], [0], [0, 1, 2]][position]
            cases.add(f"{kind} {dtype}", build(f"reduce_{kind}", x, axes=axes))
    special = np.full((3, 64), -np.inf, np.float32)
    special[1, 7], special[2, 9] = np.nan, -2
    cases.add("max of -inf and NaN", build("reduce_max", cases.given(special), axes=[1]))
    long = build("abs", cases.random("f32", 3, 100_003))
    cases.add("long sum", build("reduce_sum", long, axes=[0, 1]))
    cases.add("long argmax", build("argmax", long, axis=1))
    x, rows = cases.random("f32", 9, 512), cases.given(np.array([3, 0, 8]))
    moved = (
        build("pad", x, pads=[1, 3, 0, 61]),
        build("gather", x, rows),
        build("concat", x, x, axis=1),
    )
    for value in moved:
        cases.add(f"sum of a {value.name}", build("reduce_sum", value, axes=[1]))
    cases.add("softmax", build("softmax", cases.random("f16", 5, 70), axis=1))
    turned = build("softmax", cases.random("f32", 3, 2, 2, 7, 13), axis=4)
    cases.add("turned softmax", build.transpose(turned, [0, 1, 4, 2, 3]))
    cases.add("layernorm", build("layernorm", cases.random("f32", 2, 5, 384)))


def ordering(cases):
    build = cases.build
    ties = np.array([[1, 3, 3, -np.inf, 0], [2, np.nan, 1, np.nan, 1], [-np.inf] * 5], np.float32)
    for x in (cases.given(ties), cases.given(np.array([[0, 200, 7, 200, 0]], np.uint8))):
        cases.add("argmax", build("argmax", x, axis=1))
        cases.add("argmin", build("argmin", x, axis=1, select_last_index=True))
        cases.add("largest", build("topk", x, k=4, axis=1))
        cases.add("smallest", build("topk", x, k=5, axis=1, largest=False))
    few_values = np.random.default_rng(0).integers(0, 40, (2, 1100))
    cases.add("in rounds", build("topk", cases.given(few_values), k=15, axis=1))
    cases.add("merged", build("topk", cases.given(few_values[:, :301]), k=150, axis=1))
    cases.add("zeros", build("topk", cases.given(np.float32([-0.0, 0, -1, -0.0])), k=3))
    cases.add("across rows", build("topk", cases.random("f16", 70, 3), k=2, axis=0))
    x = cases.random("f32", 6, 40)
    cases.add("scan", build("prefix_scan_sum", x, axis=1))
    cases.add("backwards", build("prefix_scan_sum", x, axis=0, exclusive=True, reverse=True))
    cases.add("long", build("prefix_scan_sum", cases.random("i8", 2, 5000), axis=1, reverse=True))
    cases.add("vector", build("prefix_scan_sum", cases.random("i64", 9), exclusive=True))


def scatters(cases):
    rows = cases.given(np.array([4, -1, 0, 2, 0]))
    for dtype, reduction in (("f32", "none"), ("f16", "add"), ("u8", "max"), ("i64", "mul")):
        data, updates = cases.random(dtype, 5, 3), cases.random(dtype, 5, 3)
        cases.add(reduction, cases.build("scatter", data, rows, updates, reduction=reduction))
    cases.add(
        "vector", cases.build("scatter", cases.random("i32", 6), rows, cases.random("i32", 5))
    )
    zeros = cases.build.splat(0, cases.random("f32", 5, 1))
    for data in (zeros, cases.build.reshape(cases.random("f32", 5), [5, 1])):
        for _ in range(2):
            sums = cases.build("scatter", data, rows, cases.random("f32", 5, 1), reduction="add")
            cases.add("shared data", cases.build("step", sums, axes=[0], steps=[2]))
        cases.add("read afterwards", cases.build("neg", data))


def attention(cases):
    mask = np.zeros((2, 3, 16, 24), np.float32)
    mask[..., 20:], mask[0, 1, 5] = -np.inf, -np.inf
    mask[1, 2, 3] = np.finfo(np.float32).min
    for dtype, zero in (("f32", False), ("f16", True)):
        q, k, v = (cases.random(dtype, 2, 3, n, 32) for n in (16, 24, 24))
        result = cases.build(
            "attention", q, k, v, cases.given(mask), scale=0.2, zero_masked_rows=zero
        )
        cases.add(dtype, result)


def control_flow(cases):
    build, x = cases.build, cases.random("f32", 3, 4)
    branches = [Module("then"), Module("else")]
    for module, name in zip(branches, ("exp", "identity"), strict=True):
        module.add_return([Builder(module)(name, module.add_parameter("x", x.shape))])
    for flag in (True, False):
        copies = [module.copy(f"{module.name}_{flag}") for module in branches]
        cases.add("if", build("if", cases.given(flag), x, modules=copies))
    for trips in (0, 5):
        step = Builder(body := Module(f"body_{trips}"))
        shapes = {"a": Shape("i64"), "b": x.shape, "c": x.shape}
        left, total, term = (body.add_parameter(name, shape) for name, shape in shapes.items())
        left = step.elementwise("sub", left, 1)
        body.add_return([step.elementwise("greater", left, 0), left, step("add", total, term)])
        inputs = cases.given(trips > 0), cases.given(np.int64(trips)), x, x
        cases.add("loop", build("loop", *inputs, modules=[body], carried=2))


FAMILIES = [
    views,
    movement,
    empty_tensors,
    dots,
    quantized_dots,
    convolutions,
    pooling,
    reductions,
    ordering,
    scatters,
    attention,
    control_flow,
]


@pytest.mark.parametrize("family", [slow(x) if x is ordering else x for x in FAMILIES])
@slow_on("vulkan")
def test_matches_the_reference(family, target):
    family(cases := Cases())
    cases.check(target, portable=True)


@pytest.mark.parametrize("arch", [slow("x86-64-v3"), "plain"])
def test_a_long_sort_fits(arch):
    cases = Cases()
    cases.add("sort", cases.build("topk", cases.random("f32", 4, 20_000), k=20_000, axis=1))
    assert compile(cases.program, arch=arch).get_output_shapes()[1] == Shape("i64", (4, 20_000))


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx942", "gfx1100", "sm_80", "sm_90", "rdna3", "arm64"])
@pytest.mark.parametrize("family", FAMILIES)
def test_compiles_for_an_absent_device(family, arch):
    family(cases := Cases())
    executable = compile(cases.program, arch=arch, portable=True)
    assert executable.get_output_shapes() == cases.program.get_output_shapes()

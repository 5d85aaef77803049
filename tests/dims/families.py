"""Every primitive at open lengths, in families that each make one program."""

import numpy as np

import dotfuse as df
from dotfuse.dialects.dims import Sizes
from tests.support import Cases, assert_close

N, M = df.Dim(typical=8, name="n"), df.Dim(max=100, name="m")
K = df.Dim(1, 5000, 8, name="k")
SIZES = [(5, 3, 7), (0, 2, 1), (3, 0, 2), (0, 0, 1), (1, 1, 1), (67, 33, 130), (2, 2, 4500)]


class OpenCases(Cases):
    """Each case is compared by itself, so that one run names all that fail."""

    def __init__(self):
        super().__init__()
        self._makers = {}
        self.random("i8", N, M, K)

    def random(self, dtype, *lens):
        return self.build.module.add_parameter(f"x{len(self.build.module)}", df.Shape(dtype, lens))

    def made(self, dtype, lens, make):
        """A parameter that gets `make(rng, its lengths, the sizes by name)`."""
        parameter = self.random(dtype, *lens)
        self._makers[parameter.op.parameter] = make
        return parameter

    def indices(self, dtype, rows, *lens):
        return self.made(dtype, lens, lambda rng, lens, at: rng.integers(-at[rows], at[rows], lens))

    def check(self, target):
        program, rng, faults = self.program, np.random.default_rng(0), []
        executable = df.compile(program, target, portable=True)
        for sizes in SIZES:
            at = Sizes(dict(zip("nmk", sizes, strict=True)))
            shapes = (pinned := program.with_dims(at.by_name)).get_parameter_shapes()
            given = {
                name: make(rng, shapes[name].lens, at).astype(shapes[name].dtype.numpy)
                for name, make in self._makers.items()
            }
            inputs = df.generate_inputs(pinned, given)
            results = zip(executable.run(inputs), pinned.eval(inputs), strict=True)
            for name, (got, want) in zip(program.get_output_names(), results, strict=True):
                try:
                    assert_close(got, want, None, f"{name} at {sizes}")
                except AssertionError as fault:
                    faults.append(str(fault))
        assert not faults, "\n".join(faults)


def views(cases):
    build, x = cases.build, cases.random("f32", N, 6, M)
    turned = build.transpose(x, [2, 0, 1])
    cases.add("transpose", turned)
    cases.add("merged after a transpose", build("neg", build.reshape(turned, [M * N, 6])))
    cases.add("split, then turned", build.transpose(build.reshape(x, [N, 2, 3 * M]), [2, 1, 0]))
    cases.add("slice", build("slice", x, axes=[0, 2], starts=[1, 2], ends=[4, -1]))
    cases.add("last rows", build("slice", x, axes=[0], starts=[-2], ends=[2**62]))
    cases.add(
        "of a table", build("slice", cases.random("i16", 100, 3), axes=[0], starts=[0], ends=[M])
    )
    cases.add("step", build("abs", build("step", x, axes=[0, 2], steps=[2, 3])))
    cases.add("reverse", build("reverse", x, axes=[0, 2]))
    cases.add("broadcast", build.broadcast(cases.random("f16", N, 1), [2, N, M]))
    cases.add("of a number", build.splat(2.5, x))
    cases.add("input", x)
    cases.add("iota", build("iota", length=N + M, start=-K))
    cases.add("a length", build("iota", length=1, start=N * M, target_type="i32"))


def types(cases):
    build = cases.build
    for dtype in ("f16", "bf16", "f64", "f8e4m3fn", "u8", "i4", "i64", "bool"):
        x, row = cases.random(dtype, N, M), build.broadcast(cases.random(dtype, M), [N, M])
        cases.add(dtype, build("max", x, row))
    x = cases.random("f32", N, M)
    cases.add("chain", build("relu", build("add", x, cases.random("f32", N, M))))
    cases.add("division", build("div", *(cases.random("u32", N) for _ in "ab")))
    codes = build("quantizelinear", x, build.splat(0.01, x))
    cases.add("quantized", codes)
    cases.add("dequantized", build("dequantizelinear", codes, build.splat(0.5, x)))


def movement(cases):
    build = cases.build
    for dtype in ("f32", "i8"):
        x, y = cases.random(dtype, 5, N), cases.random(dtype, 5, M)
        cases.add(f"pad {dtype}", build("pad", x, pads=[1, M, 0, 3], value=-3))
        cases.add(f"concat {dtype}", build("concat", x, y, cases.random(dtype, 5, 0), x, axis=1))
    x, rows = cases.random("bf16", K, N), cases.indices("i64", K, 2, M)
    cases.add("gather", build("gather", x, rows))
    cases.add("position", build("position", rows, length=K))
    cases.add("embedding", build("gather", cases.random("f32", 9, 4), cases.indices("i32", 9, N)))
    x = cases.random("f32", N, 2)
    cases.add(
        "nothing from nothing",
        build("pad", build("gather", x, cases.indices("i32", N, N)), pads=[1, 0, 1, 0]),
    )
    tail = build("slice", x, axes=[0], starts=[3], ends=[2**62])
    cases.add("an empty tail", build("concat", cases.random("f32", M, 2), tail, x))
    cases.add(
        "many parts",
        build("concat", *(cases.random("f32", 2, N + n % 4) for n in range(40)), axis=1),
    )


def dots(cases):
    build = cases.build
    for dtype in ("f32", "f16", "bf16", "f64", "i8"):
        cases.add(dtype, build("dot", cases.random(dtype, 2, K, N), cases.random(dtype, 2, N, M)))
    a, b = cases.random("f32", 16, 24), cases.random("f32", N, 16)
    cases.add("transposed", build("dot", build.transpose(a, [1, 0]), build.transpose(b, [1, 0])))
    cases.add(
        "shared", build("dot", cases.random("f32", N, M, 16), build.broadcast(a, [N, 16, 24]))
    )
    cases.add("equal rows", build("dot", build.broadcast(cases.random("f32", 16), [N, 16]), a))
    cases.add("one sum", build("dot", cases.random("f32", 1, N), cases.random("f32", N, 1)))
    heads = build.reshape(build.elementwise("add", build("dot", b, a), 1), [N, 4, 6])
    cases.add("heads", build.transpose(heads, [1, 0, 2]))
    for left, right in (("u8", "i8"), ("f8e4m3fn", "f8e4m3fn")):
        product = build("quant_dot", cases.random(left, N, M), cases.random(right, M, 32))
        cases.add(f"{left} by {right}", product)


def convolutions(cases):
    def add(name, dtype, image, weights, op="convolution", **attributes):
        x, w = cases.random(dtype, *image), cases.random(dtype, *weights)
        cases.add(name, cases.build("relu", cases.build(op, x, w, **attributes)))

    add("padded", "f32", (2, 3, N, M + 2), (5, 3, 3, 3), padding=[1, 0, 2, 1], stride=[2, 1])
    add("any batch", "f32", (N, 3, 9, 8), (5, 3, 3, 3), padding=[1, 1], stride=[2, 2])
    add("dilated", "f16", (1, 8, N + 5, M + 4), (8, 8, 3, 2), dilation=[2, 3])
    add("pointwise", "f32", (M, 8, N + 1, 7), (4, 8, 1, 1), stride=[2, 2])
    add("grouped", "f32", (1, 6, N + 3, 7), (4, 3, 3, 3), group=2)
    add("depthwise", "f32", (M, 8, N + 1, 7), (8, 1, 3, 3), group=8, padding=[1, 1])
    add("1-D", "bf16", (2, 4, K), (3, 4, 5), padding=[2])
    add("any channels", "f32", (1, M, 6), (N, M, 2))
    add("i8", "i8", (1, 4, N + 1, 6), (4, 4, 3, 3), op="quant_convolution", padding=[1, 1])


def pooling(cases):
    def add(name, dtype, lens=(2, 3, N + 1, M + 2), **attributes):
        cases.add(name, cases.build("pooling", cases.random(dtype, *lens), **attributes))

    window = {"lengths": [3, 2], "padding": [1, 1, 1, 0], "stride": [2, 2], "ceil_mode": True}
    add("max", "f32", mode="max", **window)
    add("max of i8", "i8", (N, M, 5, 4), mode="max", lengths=[2, 2], dilations=[2, 1])
    add("average", "f16", **window)
    add("with padding", "f32", count_include_pad=True, **window)
    add("dilated", "f32", (1, 2, K + 1), lengths=[3], dilations=[2], padding=[2])
    add("whole", "f32", lengths=[N + 1, M + 2])


def reductions(cases):
    build = cases.build
    for dtype, kind, axes in (
        ("f32", "sum", [2]),
        ("f32", "mean", [0, 2]),
        ("f32", "min", [0, 1, 2]),
        ("f16", "prod", [0]),
        ("i8", "mean", [0]),
        ("i64", "max", [1]),
        ("bool", "any", [2]),
    ):
        x = cases.random(dtype, M, 4, N)
        cases.add(f"{kind} {dtype}", build(f"reduce_{kind}", x, axes=axes))
    long = build("abs", cases.random("f32", 3, 23 * K))
    cases.add("long sum", build("reduce_sum", long, axes=[0, 1]))
    cases.add("long argmax", build("argmax", long, axis=1))
    x = cases.random("f32", N, M)
    for value in (build("pad", x, pads=[1, 3, 0, 61]), build("concat", x, x, axis=1)):
        cases.add(f"sum of a {value.name}", build("reduce_sum", value, axes=[1]))
    cases.add("softmax", build("softmax", cases.random("f16", M, N), axis=1))
    turned = build("softmax", cases.random("f32", N, 2, 3, M), axis=3)
    cases.add("turned softmax", build.transpose(turned, [0, 3, 1, 2]))
    cases.add("layernorm", build("layernorm", cases.random("f32", N, M, 384)))


def ordering(cases):
    build, values = cases.build, [0, 1, 2, 3, -np.inf, np.inf, np.nan]
    ties = cases.made("f32", [M, K], lambda rng, lens, _: rng.choice(values, lens))
    cases.add("argmax", build("argmax", ties, axis=1))
    cases.add("argmin", build("argmin", ties, axis=1, select_last_index=True))
    highest = cases.made("i32", [2, K + 14], lambda rng, lens, _: 2**31 - rng.integers(1, 3, lens))
    cases.add("in rounds", build("topk", highest, k=15, axis=1, largest=False))
    cases.add("any length", build("topk", cases.random("f16", N + 2, 3), k=2, axis=0))
    cases.add("any rows", build("topk", cases.random("u8", N, 5), k=4, axis=1))
    cases.add("sorted", build("topk", ties, k=K, axis=1))
    cases.add("half", build("topk", cases.random("f32", M), k=M // 2))
    x = cases.random("f32", M, K)
    cases.add("scan", build("prefix_scan_sum", x, axis=1))
    cases.add("backwards", build("prefix_scan_sum", x, axis=0, exclusive=True, reverse=True))
    cases.add("vector", build("prefix_scan_sum", cases.random("i64", N), reverse=True))


def scatters(cases):
    build, rows = cases.build, cases.indices("i64", K, N)
    for dtype, reduction in (("f32", "none"), ("f16", "add"), ("u8", "max")):
        data, updates = cases.random(dtype, K, M), cases.random(dtype, N, M)
        cases.add(reduction, build("scatter", data, rows, updates, reduction=reduction))
    cases.add("vector", build("scatter", cases.random("i32", K), rows, cases.random("i32", N)))
    zeros = build.splat(0, cases.random("f32", K, 1))
    for _ in range(2):
        sums = build("scatter", zeros, rows, cases.random("f32", N, 1), reduction="add")
        cases.add("shared data", build("step", sums, axes=[0], steps=[2]))


def attention(cases):
    for dtype, zero in (("f32", False), ("f16", True)):
        q, k, v = (cases.random(dtype, 2, 3, n, 32) for n in (N, M, M))
        hidden = cases.made(
            "f32", [2, 3, N, M], lambda rng, lens, _: rng.choice([0, -np.inf], lens)
        )
        cases.add(
            dtype, cases.build("attention", q, k, v, hidden, scale=0.2, zero_masked_rows=zero)
        )


def control_flow(cases):
    build, x = cases.build, cases.random("f32", N, M)
    step = df.Builder(body := df.Module("body"))
    shapes = {"a": df.Shape("i64"), "b": x.shape, "c": x.shape}
    left, total, term = (body.add_parameter(name, shape) for name, shape in shapes.items())
    left = step.elementwise("sub", left, 1)
    body.add_return([step.elementwise("greater", left, 0), left, step("add", total, term)])
    start = build.literal(np.array(True)), build.literal(np.array(3))
    cases.add("loop", build("loop", *start, x, x, modules=[body], carried=2))


FAMILIES = [
    views,
    types,
    movement,
    dots,
    convolutions,
    pooling,
    reductions,
    ordering,
    scatters,
    attention,
    control_flow,
]

"""A hypothesis strategy for valid programs. Each rule adds one kind of operator to a graph."""

import math
import random

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

import dotfuse as df
from dotfuse.dialects.ops.elementwise import TABLE, Kind
from tests.fuzz.graphs import ALL_TYPES, Graph
from tests.fuzz.rounding import ROUNDING, Rejected

T = df.DType
RULES = []
_INEXACT = {"add", "sub", "mul", "div", "pow", "mod", "fmod", "sqdiff", "prelu"}
_COMMON = ("add", "add", "mul", "mul", "sub", "relu", "tanh", "max")


def case_of(seed, types=ALL_TYPES):
    graph = Graph(random.Random(seed), tuple(types))
    with np.errstate(all="ignore"):
        for _ in range(graph.random.randint(1, 12)):
            graph.grow(graph.pick(RULES))
        return graph.finish()


def cases(types=ALL_TYPES):
    return st.integers(0, 1 << 32).map(lambda seed: case_of(seed, types))


def seeded(examples):
    """Settings for a test that draws the same examples on every run."""
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def rule(weight):
    def register(function):
        RULES.extend([function] * weight)
        return function

    return register


def like(g, x, **options):
    return g.operand(x.shape.dtype, x.shape.lens, **options)


def some_axes(g, x):
    axes = g.random.sample(range(x.shape.rank), g.random.randint(1, x.shape.rank))
    return [axis - x.shape.rank * g.chance(0.2) for axis in axes]


def an_axis(g, x):
    return g.random.randrange(-x.shape.rank, x.shape.rank)


def ranked(g, accepts=Kind.ANY, **options):
    return g.value(accepts, ranks=range(1, 6), **options)


def as_type(g, x, dtypes):
    return x if x.shape.dtype in dtypes else g.add("convert", x, target_type=g.pick(dtypes))


def indices(g, length, lens):
    dtype = g.pick((T.I64, T.I64, T.I32))
    drawn = [g.random.randrange(-length, length) for _ in range(math.prod(lens))] if length else 0
    return g.source(np.resize(np.array(drawn, dtype.numpy), lens))


@rule(24)
def elementwise(g):
    name = g.pick(_COMMON if g.chance(0.5) else TABLE)
    row = TABLE[name]
    x = g.value(Kind.FLOAT if row.transcendental else row.accepts, exact=name == "equal")
    if name in ("sqrt", "rsqrt", "log", "log2", "pow", "acosh") and x.shape.dtype.is_float:
        x = g.add("add", g.add("abs", x), g.ones(x.shape), rounds=True)
    operands = [x, *(like(g, x, exact=name == "equal") for _ in range(row.arity - 1))]
    if name != "pow":
        g.random.shuffle(operands)
    return g.add(name, *operands, rounds=row.transcendental or name in _INEXACT)


@rule(3)
def with_a_special_constant(g):
    """The constants that algebraic rewrites look for."""
    x = g.value(Kind.NUMBER)
    number = np.asarray(g.pick((0, 1, 1, -1, 2, 0.5, 3))).astype(x.shape.dtype.numpy)
    constant = g.add("multibroadcast", g.source(number, literal=True), out_lens=x.shape.lens)
    operands = (x, constant) if g.chance(0.7) else (constant, x)
    return g.add(g.pick(("add", "sub", "mul", "div", "pow")), *operands, rounds=True)


@rule(1)
def transcendental_on_integers(g):
    """Truncation may go either way just beside an integer, so nothing may use the result."""
    name = g.pick(("sqrt", "tanh", "sigmoid", "erf", "atan", "asinh", "leaky_relu"))
    result = g.add(name, x := g.fresh(g.pick((T.I8, T.U8)), g.lens()))
    real = result.op.compute(g.values[x].astype(np.float64))
    distance = np.abs(real - np.rint(real))
    g.errors[result] = 0.5 * ((distance > 0) & (distance < ROUNDING[T.F32] * np.abs(real)))
    g.finals.append(result)
    return []


@rule(2)
def activation(g):
    name, attributes = g.pick(
        [("leaky_relu", {"alpha": 0.2}), ("elu", {}), ("gelu", {"approximate": g.chance(0.5)})]
    )
    return g.add(name, g.value(Kind.FLOAT), rounds=True, **attributes)


@rule(2)
def where(g):
    x = g.value()
    return g.add("where", g.operand(T.BOOL, x.shape.lens), x, like(g, x))


@rule(5)
def convert(g):
    return g.add("convert", g.value(), target_type=g.dtype())


@rule(1)
def bit_cast(g):
    x = g.fresh(g.dtype(Kind.NUMBER), g.lens())
    integers = [t for t in g.types if t.is_integer and t.size == x.shape.dtype.size]
    return g.add("bit_cast", x, target_type=g.pick(integers or [T.U8]))


@rule(2)
def quantize(g):
    x = as_type(g, g.value(Kind.FLOAT, exact=True), (T.F32, T.F16))
    dtype, lens = g.pick([t for t in (T.I8, T.U8, T.I4, T.F8E4M3FN) if t in g.types]), x.shape.lens
    step = g.source(np.asarray(g.pick((0.02, 0.25)), x.shape.dtype.numpy), literal=True)
    offset = np.asarray(g.pick((0, 3)) if dtype.is_integer else 0).astype(dtype.numpy)
    scale = g.add("multibroadcast", step, out_lens=lens)
    zero = g.add("multibroadcast", g.source(offset, literal=True), out_lens=lens)
    quantized = g.add("quantizelinear", x, scale, zero)
    if g.chance(0.3):
        return quantized
    return g.add("dequantizelinear", quantized, scale, zero, rounds=True)


@rule(5)
def transpose(g):
    x = g.value()
    return g.add("transpose", x, permutation=g.random.sample(range(x.shape.rank), x.shape.rank))


@rule(5)
def reshape(g):
    x = g.value()
    lens, left = [], x.shape.elements
    for _ in range(g.random.randint(0, 3)):
        lens.append(g.pick([n for n in range(1, 66) if left % n == 0]))
        left //= lens[-1]
    return g.reshape(x, [*lens, left])


@rule(3)
def broadcast(g):
    x = g.value(ranks=range(5))
    lens = [g.pick((1, 2, 5)) if n == 1 else n for n in x.shape.lens]
    if g.chance(0.5):
        return g.add("multibroadcast", x, out_lens=[g.pick((1, 3)), *lens])
    return g.add("broadcast", x, out_lens=[*lens, g.pick((1, 4))], axis=0)


@rule(4)
def slice_(g):
    x = ranked(g)
    axes = some_axes(g, x)
    steps = [g.pick((1, 1, 1, 2, 3, -1, -2)) for _ in axes]
    bounds = [
        (g.random.randint(0, x.shape.lens[axis] // 2), g.pick((-1, 999, x.shape.lens[axis])))
        for axis in axes
    ]
    starts, ends = zip(
        *(b if s > 0 else (b[1], -999) for b, s in zip(bounds, steps, strict=True)), strict=True
    )
    return g.add("slice", x, axes=axes, starts=starts, ends=ends, steps=steps)


@rule(3)
def other_view(g):
    x = g.value(ranks=range(1, 5))
    axes = some_axes(g, x)
    name, attributes = g.pick(
        [
            *((name, {}) for name in ("identity", "contiguous", "squeeze")),
            *((name, {"axes": axes[:1]}) for name in ("unsqueeze", "reverse")),
            ("flatten", {"axis": axes[0]}),
            ("step", {"axes": axes, "steps": [g.pick((2, 3, -2)) for _ in axes]}),
        ]
    )
    return g.add(name, x, **attributes)


@rule(3)
def concat(g):
    x = ranked(g)
    axis, parts = an_axis(g, x), [x]
    for _ in range(g.random.randint(0, 3)):
        lens = list(x.shape.lens)
        lens[axis] = g.pick((lens[axis], lens[axis], 0, 1, 5))
        parts.insert(g.random.randint(0, len(parts)), g.operand(x.shape.dtype, lens))
    return g.add("concat", *parts, axis=axis)


@rule(2)
def pad(g):
    x = ranked(g)
    pads = [g.pick((0, 0, 1, 2)) for _ in range(2 * x.shape.rank)]
    return g.add("pad", x, pads=pads, value=g.pick((0, 0, 1)))


@rule(3)
def gather(g):
    x = g.value(ranks=range(1, 5))
    axis = an_axis(g, x)
    return g.add(
        "gather", x, indices(g, x.shape.lens[axis], g.lens(g.pick((0, 1, 2)), 20)), axis=axis
    )


@rule(1)
def random_bits(g):
    words = g.add("convert", indices(g, 300, g.lens()), target_type="u32")
    return g.add("random_bits", *[words] * 4)


@rule(1)
def position(g):
    length = g.pick((1, 7, 300))
    return g.add("position", indices(g, length, g.lens()), length=length)


@rule(1)
def scatter(g):
    x = ranked(g, Kind.NUMBER)
    count = g.random.randint(1, 5) * bool(x.shape.lens[0])
    rows = indices(g, x.shape.lens[0], (count,))
    updates = g.operand(x.shape.dtype, (count, *x.shape.lens[1:]))
    reduction = g.pick(("none", "add", "mul", "min", "max"))
    return g.add("scatter", x, rows, updates, reduction=reduction, rounds=reduction in _INEXACT)


@rule(6)
def reduce(g):
    kind = g.pick(("sum", "sum", "mean", "mean", "max", "min", "prod", "all", "any"))
    x = ranked(g, Kind.BOOL if kind in ("all", "any") else Kind.NUMBER)
    reduced = g.add(f"reduce_{kind}", x, axes=some_axes(g, x), rounds=kind not in ("max", "min"))
    if g.chance(0.6):
        return reduced
    return g.add("max", x, g.add("multibroadcast", reduced, out_lens=x.shape.lens))


@rule(2)
def order(g):
    x = ranked(g, Kind.NUMBER, exact=True)
    axis, flag = an_axis(g, x), g.chance(0.5)
    if g.chance(0.5):
        return g.add(g.pick(("argmax", "argmin")), x, axis=axis, select_last_index=flag)
    both = g.add("topk", x, axis=axis, largest=flag, k=g.random.randint(0, x.shape.lens[axis]))
    return [g.add("get_tuple_elem", both, index=i) for i in g.pick(([0], [1], [0, 1]))]


@rule(1)
def scan(g):
    x = ranked(g, Kind.NUMBER)
    flags = {"exclusive": g.chance(0.5), "reverse": g.chance(0.5)}
    return g.add("prefix_scan_sum", x, axis=an_axis(g, x), rounds=True, **flags)


@rule(4)
def normalize(g):
    x, name = ranked(g, Kind.FLOAT), g.pick(("softmax", "logsoftmax", "layernorm"))
    axis = -1 if g.chance(0.6) else an_axis(g, x)
    return g.add(
        name, x, rounds=True, **({"axes": [axis]} if name == "layernorm" else {"axis": axis})
    )


@rule(1)
def batch_norm(g):
    x = g.value(Kind.FLOAT, ranks=range(2, 6))
    mean, variance, scale, bias = (g.fresh(x.shape.dtype, x.shape.lens[1:2], True) for _ in "1234")
    variance = g.add("exp", variance, rounds=True)
    return g.add("batch_norm_inference", x, mean, variance, scale, bias, rounds=True)


def contraction_input(g, name, ranks):
    """The operator's name, its first operand, and the type of its second."""
    x = g.value(Kind.FLOAT if g.chance(0.7) else Kind.NUMBER, ranks=ranks)
    if x.shape.dtype in (T.I8, T.U8) and g.chance(0.8):
        return f"quant_{name}", x, g.pick((T.I8, T.U8))
    is_fp8 = x.shape.dtype.is_float and x.shape.dtype.size == 1
    return f"quant_{name}" if is_fp8 else name, x, x.shape.dtype


@rule(8)
def dot(g):
    name, x, dtype = contraction_input(g, "dot", range(2, 5))
    *batch, rows, columns = x.shape.lens
    if g.chance(0.75):
        return g.add(name, x, g.operand(dtype, (*batch, columns, *g.lens(1))), rounds=True)
    return g.add(name, g.operand(dtype, (*batch, *g.lens(1), rows)), x, rounds=True)


def window(g, spatial):
    def each(*options):
        return [g.pick(options) for _ in spatial]

    taps = [g.random.randint(1, max(1, min(n, 4))) for n in spatial]
    padding = [g.random.randrange(k) for k in taps * g.pick((1, 2))]
    return taps, each(1, 1, 1, 2), {"padding": padding, "stride": each(1, 1, 2, 3)}


@rule(5)
def convolution(g):
    name, x, dtype = contraction_input(g, "convolution", (3, 4, 4, 4, 5))
    last, lens = g.chance(0.3), x.shape.lens
    channels, spatial = (lens[-1], lens[1:-1]) if last else (lens[1], lens[2:])
    groups = g.pick([1, 1, *(n for n in range(1, channels + 1) if channels % n == 0)])
    taps, dilation, geometry = window(g, spatial)
    filters = groups * g.pick((1, 2, 3, 8, 17) if groups < 4 else (1, 2))
    inner = (*taps, channels // groups) if last else (channels // groups, *taps)
    weights = g.operand(dtype, (filters, *inner))
    return g.add(
        name,
        x,
        weights,
        rounds=True,
        group=groups,
        dilation=dilation,
        channels_last=last,
        **geometry,
    )


@rule(3)
def pooling(g):
    mode, last = g.pick(("max", "average")), g.chance(0.3)
    x = g.value(Kind.NUMBER if mode == "max" else Kind.FLOAT, ranks=(3, 4, 4, 5))
    taps, dilations, geometry = window(g, x.shape.lens[1:-1] if last else x.shape.lens[2:])
    flags = {"ceil_mode": g.chance(0.3), "count_include_pad": g.chance(0.3), "channels_last": last}
    return g.add(
        "pooling", x, rounds=mode != "max", mode=mode, lengths=taps, dilations=dilations,
        **geometry, **flags,
    )  # fmt: skip


@rule(2)
def attention(g):
    q = g.value(Kind.FLOAT, ranks=range(2, 5))
    (*batch, rows, depth), (keys, width), dtype = q.shape.lens, g.lens(2), q.shape.dtype
    if not keys:
        raise Rejected
    operands = [q, g.operand(dtype, (*batch, keys, depth)), g.operand(dtype, (*batch, keys, width))]
    operands += [g.operand(dtype, (*batch, rows, keys))] if g.chance(0.5) else []
    return g.add("attention", *operands, scale=1 / math.sqrt(depth or 1), rounds=True)


def submodule(g, text):
    module = df.parse_text(g.declarations + text).get_main_module()
    module.name = f"inner{len(g.module)}_{g.random.randrange(1 << 30)}"
    return module


@rule(1)
def branch(g):
    x = g.value(Kind.NUMBER, exact=True)
    modules = [submodule(g, f"x = @param:x -> {x.shape}\ny = {op}(x)") for op in ("abs", "neg")]
    chosen = g.add("if", g.operand(T.BOOL, ()), x, modules=modules)
    return g.add("get_tuple_elem", chosen)


@rule(1)
def loop(g):
    x = g.value(Kind.NUMBER, exact=True)
    body = f"""
        count = @param:x0 -> i32[]
        x = @param:x1 -> {x.shape}
        fixed = @param:x2 -> {x.shape}
        one = @literal{{1}} -> i32[]
        left = sub(count, one)
        again = greater(left, one)
        negated = neg(x)
        next = max(negated, fixed)
        @return(again, left, next)"""
    inputs = (g.source(np.int32(g.random.randint(0, 5))), x, like(g, x, exact=True))
    done = g.add("loop", g.operand(T.BOOL, ()), *inputs, modules=[submodule(g, body)], carried=2)
    return g.add("get_tuple_elem", done, index=1)

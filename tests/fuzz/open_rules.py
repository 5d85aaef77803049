"""Rules for graphs with open dimensions: those of fixed graphs that need no number, and more."""

import math
import random
import warnings

import numpy as np

import dotfuse as df
from dotfuse.dialects.dims import ceil_div, divides, is_open, maximum, minimum
from dotfuse.dialects.ops.elementwise import Kind
from tests.fuzz import rules
from tests.fuzz.graphs import ALL_TYPES
from tests.fuzz.open_graphs import OpenGraph
from tests.fuzz.rules import an_axis, as_type, contraction_input, like, ranked, some_axes

T = df.DType
_SHARED = {
    *("elementwise", "with_a_special_constant", "activation", "where", "convert", "bit_cast"),
    *("quantize", "transpose", "concat", "pad", "reduce", "scan", "normalize", "batch_norm"),
    *("dot", "branch", "loop"),
}
RULES = [found for found in rules.RULES if found.__name__ in _SHARED]
_PRECISIONS = {
    "fp16": T.F16,
    "bf16": T.BF16,
    "int8": T.I8,
    "fp8": T.F8E4M3FN,
    "int4_weights": T.U4,
}


def open_case_of(seed, types=ALL_TYPES):
    """Its dimensions are named for the seed, so that cases can share a program."""
    graph = OpenGraph(random.Random(f"open {seed}"), tuple(types), seed)
    usable = [name for name, dtype in _PRECISIONS.items() if dtype in types]
    precision = graph.pick(usable) if graph.chance(0.25) else None
    with np.errstate(all="ignore"):
        for _ in range(graph.random.randint(1, 10)):
            graph.grow(graph.pick(LAYERS if precision and graph.chance(0.5) else RULES))
        case = graph.finish()
        return case.with_program(_quantized(case, precision)) if precision else case


def _quantized(case, precision):
    program, samples = case.program.copy(), [sample.inputs for sample in case.samples]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*empty in every calibration sample")
        df.quantize(program, df.Precision(calibration=samples, **{precision: True}))
    return program


def rule(weight):
    def register(function):
        RULES.extend([function] * weight)
        return function

    return register


def spread(g, x, lens):
    return x if x.shape.lens == tuple(lens) else g.add("multibroadcast", x, out_lens=lens)


def number(g, value, x):
    scalar = g.source(np.asarray(value).astype(x.shape.dtype.numpy), literal=True)
    return spread(g, scalar, x.shape.lens)


def along(g, vector, axis, lens):
    column = g.reshape(vector, (lens[axis], *[1] * (len(lens) - 1 - axis % len(lens))))
    return spread(g, column, lens)


def replaced(lens, axis, *new):
    axis %= len(lens)
    return (*lens[:axis], *new, *lens[axis + 1 :])


def indices(g, length, lens):
    dtype = g.pick((T.I64, T.I64, T.I32))
    if not is_open(*lens) and g.chance(0.3):  # An axis that is not empty has both ends.
        return g.source(np.full(lens, g.pick((0, -1)), dtype.numpy), literal=True)

    def make(random, pinned, sizes):
        limit = max(sizes[length], 1)
        drawn = np.random.default_rng(random.getrandbits(32)).integers(-limit, limit, pinned)
        return np.asarray(drawn, dtype.numpy)

    return g.parameter(dtype, lens, make)


@rule(4)
def iota(g):
    """Positions, or a length, as a term or in a mask."""
    x = ranked(g, Kind.NUMBER)
    lens, axis, dtype = x.shape.lens, an_axis(g, x), g.pick((T.I32, T.I64))

    def positions(axis):
        start = g.pick((0, 0, 1, -2, g.length()))
        return along(
            g, g.add("iota", length=lens[axis], start=start, target_type=dtype), axis, lens
        )

    if g.chance(0.5):
        return g.add("where", g.add("less", positions(axis), positions(-1)), x, like(g, x))
    size = g.reshape(g.add("iota", length=1, start=g.length(), target_type=dtype), ())
    term = spread(g, size, lens) if g.chance(0.3) else positions(axis)
    return g.add("add", x, g.add("convert", term, target_type=x.shape.dtype))


@rule(2)
def cast(g):
    """Requires a length to equal another."""
    x = ranked(g)
    axis = an_axis(g, x)
    n = x.shape.lens[axis]
    other = g.pick((g.length(), g.length(), 2 * (n // 2), 2 * ceil_div(n, 2), g.size[n]))
    return spread(g, x, (*[3] * g.chance(0.2), *replaced(x.shape.lens, axis, other)))


@rule(6)
def reshape(g):
    """Merges and splits axes. An open length is split only where that is required to be exact."""
    x = ranked(g)
    lens = x.shape.lens
    for _ in range(g.random.randint(1, 2)):
        axis = g.random.randrange(len(lens))
        n, factor = lens[axis], g.pick((1, 2, 4, *g.dims))
        if g.chance(0.5):
            lens = (*lens[:axis], math.prod(lens[axis : axis + 2]), *lens[axis + 2 :])
        elif len(lens) < 5 and (divides(factor, n) or (factor == 2 and g.chance(0.5))):
            lens = replaced(lens, axis, *g.random.sample((factor, n // factor), 2))
    return g.reshape(x, g.random.sample(lens, len(lens)) if g.chance(0.1) else lens)


@rule(3)
def broadcast(g):
    x = g.value(ranks=range(5))
    lens = [g.pick((1, 2, g.length())) if n == 1 else n for n in x.shape.lens]
    if g.chance(0.5):
        return g.add("multibroadcast", x, out_lens=[g.pick((1, g.length())), *lens])
    return g.add("broadcast", x, out_lens=[*lens, g.pick((4, g.length()))], axis=0)


@rule(6)
def slice_(g):
    x = ranked(g)
    axes, starts, ends, steps = some_axes(g, x)[:2], [], [], []
    for axis in axes:
        n, step = x.shape.lens[axis], g.pick((1, 1, 1, 2, 3, -1, -2))
        low = g.pick((0, 0, 0, 1, -1, -3, n // 2, g.pick(g.dims) // 2, -(2**63)))
        high = g.pick((-1, 2**63 - 1, 2**63 - 1, n, 3, g.length()))
        starts.append(low if step > 0 else high)
        ends.append(high if step > 0 else low)
        steps.append(step)
    return g.add("slice", x, axes=axes, starts=starts, ends=ends, steps=steps)


@rule(1)
def table_of_positions(g):
    """The first rows of a constant, which must have enough of them."""
    x = ranked(g, Kind.NUMBER)
    axis, table = an_axis(g, x), g.fresh(x.shape.dtype, (40,), literal=True)
    n = x.shape.lens[axis]
    rows = g.add("slice", table, axes=[0], starts=[0], ends=[maximum(n, 0)])
    return g.add("add", x, along(g, spread(g, rows, (n,)), axis, x.shape.lens))


@rule(2)
def other_view(g):
    x = g.value(ranks=range(1, 5))
    axes = some_axes(g, x)
    name, attributes = g.pick(
        [
            *((name, {"axes": axes[:1]}) for name in ("squeeze", "unsqueeze", "reverse")),
            ("flatten", {"axis": axes[0]}),
            ("step", {"axes": axes, "steps": [g.pick((2, 3, -2)) for _ in axes]}),
        ]
    )
    return g.add(name, x, **attributes)


@rule(2)
def append(g):
    """Like a cache: a part of open length, and perhaps a slice that takes one part back."""
    x = ranked(g)
    axis, past = an_axis(g, x), g.length()
    earlier = g.operand(x.shape.dtype, replaced(x.shape.lens, axis, past))
    whole = g.add("concat", earlier, x, axis=axis)
    start, end = g.pick(((0, past), (past, 2**63 - 1), (-1, 2**63 - 1)))
    return (
        g.add("slice", whole, axes=[axis], starts=[start], ends=[end]) if g.chance(0.4) else whole
    )


@rule(2)
def pad_by_a_length(g):
    x = ranked(g)
    pads = [g.pick((0, 0, 0, 1, -n % 4, g.pick(g.dims))) for n in x.shape.lens * 2]
    return g.add("pad", x, pads=pads, value=g.pick((0, 0, 1)))


@rule(4)
def gather(g):
    x = g.value(ranks=range(1, 5))
    axis = an_axis(g, x)
    n = x.shape.lens[axis]
    if g.chance(0.7):
        chosen = indices(g, n, g.lens(g.pick((0, 1, 2)), 20))
    elif g.chance(0.5):
        chosen = g.add("iota", length=g.pick((n // 2, minimum(n, 3))), start=g.pick((0, -n)))
    else:
        doubled = g.add("iota", length=2 * n)
        chosen = g.add("div", doubled, number(g, 2, doubled))
    if g.chance(0.1):
        chosen = spread(g, chosen, (g.length(), *chosen.shape.lens))
    return g.add("gather", x, chosen, axis=axis)


@rule(1)
def position(g):
    length = g.pick((7, g.length()))
    return g.add("position", indices(g, length, g.lens()), length=length)


@rule(2)
def scatter(g):
    x = ranked(g, Kind.NUMBER)
    count = g.pick((1, 3, g.length(), x.shape.lens[0]))
    updates = g.operand(x.shape.dtype, (count, *x.shape.lens[1:]))
    reduction = g.pick(("none", "add", "mul", "min", "max"))
    return g.add("scatter", x, indices(g, x.shape.lens[0], (count,)), updates, reduction=reduction)


@rule(3)
def order(g):
    x = ranked(g, Kind.NUMBER, exact=True)
    axis, flag = an_axis(g, x), g.chance(0.5)
    if g.chance(0.4):
        return g.add(g.pick(("argmax", "argmin")), x, axis=axis, select_last_index=flag)
    n = x.shape.lens[axis]
    both = g.add("topk", x, axis=axis, largest=flag, k=g.pick((1, 3, n, n // 2, minimum(n, 5))))
    return [g.add("get_tuple_elem", both, index=i) for i in g.pick(([0], [1], [0, 1]))]


def window(g, spatial):
    """Some paddings depend on the length, to give one output for each stride of inputs."""
    taps, strides = ([g.pick(each) for _ in spatial] for each in ((1, 2, 3, 3, 4), (1, 1, 2, 3)))
    padding = [g.random.randrange(k) for k in taps * 2]
    if g.chance(0.2):
        steps = zip(spatial, taps, strides, strict=True)
        totals = [maximum((ceil_div(n, s) - 1) * s + k - n, 0) for n, k, s in steps]
        padding = [*(n // 2 for n in totals), *(n - n // 2 for n in totals)]
    return taps, [g.pick((1, 1, 1, 2)) for _ in spatial], {"padding": padding, "stride": strides}


def image(g, dtype, last=False):
    """A value with a fixed number of channels."""
    axis = -1 if last else 1
    images = [x for x in g.results if x.shape.dtype is dtype and x.shape.rank in (3, 4, 5)]
    if (usable := [x for x in images if not is_open(x.shape.lens[axis])]) and g.chance(0.8):
        return usable[-1]
    lens = g.lens(g.pick((3, 4, 4, 4, 5)), 256)
    return g.fresh(dtype, replaced(lens, axis, g.pick((1, 3, 4, 8, 16, 32))), literal=False)


@rule(5)
def convolution(g):
    name, x, dtype = contraction_input(g, "convolution", range(6))
    x = image(g, x.shape.dtype, last := g.chance(0.3))
    lens = x.shape.lens
    channels, spatial = (lens[-1], lens[1:-1]) if last else (lens[1], lens[2:])
    groups = g.pick([1, 1, *(n for n in range(1, channels + 1) if channels % n == 0)])
    taps, dilation, geometry = window(g, spatial)
    filters = groups * g.pick((1, 2, 3, 8, 17) if groups < 4 else (1, 2))
    inner = (*taps, channels // groups) if last else (channels // groups, *taps)
    weights = g.operand(dtype, (filters, *inner))
    return g.add(name, x, weights, group=groups, dilation=dilation, channels_last=last, **geometry)


@rule(3)
def pooling(g):
    mode, last = g.pick(("max", "average")), g.chance(0.3)
    x = g.value(Kind.NUMBER if mode == "max" else Kind.FLOAT, ranks=(3, 4, 4, 5))
    spatial = x.shape.lens[1:-1] if last else x.shape.lens[2:]
    if g.chance(0.15):
        return g.add("pooling", x, mode=mode, lengths=spatial, channels_last=last)
    taps, dilations, geometry = window(g, spatial)
    flags = {"ceil_mode": g.chance(0.3), "count_include_pad": g.chance(0.3), "channels_last": last}
    return g.add("pooling", x, mode=mode, lengths=taps, dilations=dilations, **geometry, **flags)


def causal_mask(g, lens):
    rows, keys = (
        g.add("iota", length=n, start=start) for n, start in zip(lens[-2:], (1, 0), strict=True)
    )
    return g.add("less", along(g, keys, -1, lens), along(g, rows, -2, lens))


@rule(4)
def attention(g):
    """As one operator, or spelled out."""
    dtype, batch = g.pick((T.F32, T.F32, g.dtype(Kind.FLOAT))), g.lens(g.pick((0, 1, 2)), 12)
    rows, keys = (g.pick((1, 5, g.length(), g.length(), g.length())) for _ in "rk")
    depth, width = (g.pick((4, 8, 16, 32, g.length())) for _ in "dw")
    q, k, v = (
        g.operand(dtype, (*batch, *m)) for m in [(rows, depth), (keys, depth), (keys, width)]
    )
    lens = (*batch, rows, keys)
    bias = [g.operand(dtype, lens)] if g.chance(0.4) else []
    mask = [causal_mask(g, lens) if g.chance(0.6) else g.operand(T.BOOL, lens)] * g.chance(0.5)
    if g.chance(0.5):
        return g.add("attention", q, k, v, *bias, *mask, scale=0.25, fill=-20.0 if mask else None)
    swapped = g.add("transpose", k, permutation=[*range(len(batch)), len(batch) + 1, len(batch)])
    scores = g.add("dot", q, swapped)
    scores = g.add("mul", scores, number(g, 0.25, scores))
    scores = g.add("where", *mask, scores, number(g, -20, scores)) if mask else scores
    scores = g.add("add", scores, *bias) if bias else scores
    return g.add("dot", g.add("softmax", scores, axis=-1), v)


def biased(g, x, axis):
    for name in g.random.sample(("add", "add", "mul"), g.random.randint(0, 2)):
        vector = g.fresh(x.shape.dtype, (x.shape.lens[axis],), literal=True)
        x = g.add(name, x, along(g, vector, axis, x.shape.lens))
    return g.add("relu", x) if g.chance(0.3) else x


@rule(3)
def dense_layers(g):
    """Dots of one value by constants, which passes collapse, merge and quantize."""
    x = as_type(g, g.value(Kind.FLOAT, ranks=range(2, 5)), (T.F32,))
    if is_open(x.shape.lens[-1]):
        x = g.fresh(T.F32, (*x.shape.lens[:-1], g.pick((3, 16, 32))), literal=False)
    *batch, _, depth = x.shape.lens
    results = []
    for _ in range(g.pick((1, 1, 2, 3))):
        weights = g.fresh(T.F32, (depth, g.pick((1, 5, 16, 33))), literal=True)
        y = biased(g, g.add("dot", x, spread(g, weights, (*batch, *weights.shape.lens))), -1)
        results.append(g.add("slice", y, axes=[-1], starts=[1], ends=[9]) if g.chance(0.3) else y)
    return results


@rule(3)
def convolution_layer(g):
    x = image(g, T.F32)
    rank, channels = x.shape.rank, x.shape.lens[1]
    if g.chance(0.3):
        pads = [g.pick((0, 1, n % 2)) * (i % rank > 1) for i, n in enumerate(x.shape.lens * 2)]
        x = g.add("pad", x, pads=pads)
    taps, _, geometry = window(g, x.shape.lens[2:])
    if g.chance(0.3):
        taps, geometry = [3] * (rank - 2), {"padding": [1] * (rank - 2)}
    weights = g.fresh(T.F32, (g.pick((channels, 4, 16)), channels, *taps), literal=True)
    y = biased(g, g.add("convolution", x, weights, **geometry), 1)
    return g.add("add", y, x) if y.shape == x.shape else y


LAYERS = (dense_layers, dense_layers, convolution_layer, convolution_layer, attention)

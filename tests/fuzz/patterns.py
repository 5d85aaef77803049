"""Random instances of what the passes match, and near misses, on hostile values.

A near miss is a pattern with one thing wrong for its rule: a constant out of range or along another
axis, operands the other way round, or a value in the middle that is also a result.
"""

import math
import random
from dataclasses import dataclass

import ml_dtypes
import numpy as np

import dotfuse as df
from dotfuse.dialects.program import format_program
from tests.fuzz.envelope import envelopes

T = df.DType
NAN, INF = math.nan, math.inf
PATTERNS = {}


@dataclass
class PatternCase:
    name: str
    program: df.Program
    inputs: dict
    expected: list
    """An `Envelope` for each output."""

    def __repr__(self):
        return f"{format_program(self.program, full=True)}\n{self.inputs}"

    def complaint(self, results):
        """What is wrong with these results, or None."""
        for position, (got, allowed) in enumerate(zip(results, self.expected, strict=True)):
            if (wrong := allowed.excludes(got)).any():
                at = int(wrong.argmax())
                return (
                    f"{self.name}: output {position} has {wrong.sum()} wrong of {got.size}: "
                    f"{got.flat[at]} at {at} for {allowed.low.flat[at]} to {allowed.high.flat[at]}"
                )
        return None


def pattern_of(name, seed):
    draw = Drawing(random.Random(f"{name} {seed}"))
    with np.errstate(all="ignore"):
        results = PATTERNS[name](draw)
    draw.module.add_return([*(results if isinstance(results, list) else [results]), *draw.leaked])
    expected = envelopes(draw.module, draw.inputs)
    return PatternCase(f"{name} {seed}", draw.program, draw.inputs, expected)


def pattern(function):
    PATTERNS[function.__name__] = function
    return function


class Drawing(df.Builder):
    def __init__(self, random):
        self.program, self.random, self.inputs, self.leaked = df.Program(), random, {}, []
        super().__init__(self.program.get_main_module())

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def some(self, most, least=0):
        return range(self.random.randint(least, most))

    def float_type(self):
        return self.pick(T.F32, T.F32, T.F32, T.F32, T.F16, T.BF16)

    def hostile(self, dtype):
        if not dtype.is_float:
            return self.pick(0, *dtype.limits)
        info = ml_dtypes.finfo(dtype.numpy)
        far = [float(x) ** power for x in (info.max, info.tiny) for power in (1, 0.8, 0.55)]
        return self.pick(1, -1) * self.pick(NAN, NAN, INF, INF, 0.0, 0.0, *far)

    def values(self, dtype, lens, spoiled):
        """Ordinary values, with a few hostile ones if they are to be `spoiled`."""
        array = np.array(df.generate_argument(df.Shape(dtype, lens), self.random.getrandbits(16)))
        for _ in self.some(1 + array.size // 24, 1) if spoiled and array.size else ():
            array.flat[self.random.randrange(array.size)] = self.hostile(dtype)
        return array

    def given(self, array):
        name = f"p{len(self.inputs)}"
        self.inputs[name] = np.asarray(array)
        return self.module.add_parameter(name, df.Shape.of(self.inputs[name]))

    def input(self, dtype, *lens, risk=0.8):
        return self.given(self.values(dtype, lens, self.chance(risk)))

    def constant(self, dtype, *lens, risk=0.15):
        return self.literal(self.values(dtype, lens, self.chance(risk)))

    def number(self, dtype, *usual, risk=0.15):
        value = self.hostile(dtype) if self.chance(risk) else self.pick(*usual)
        return self.literal(np.array(value).astype(dtype.numpy))

    def apply(self, name, x, other):
        """`x` comes first, but for a near miss. Its result may leak."""
        operands = (other, x) if self.chance(0.15) else (x, other)
        return self.leak(self.elementwise(name, *operands))

    def leak(self, value):
        self.leaked += [value] * self.chance(0.04)
        return value

    def swap_last(self, x):
        rank = x.shape.rank
        return self.transpose(x, [*range(rank - 2), rank - 1, rank - 2])

    def quantize(self, x, dtype=None):
        scale = self.number(x.shape.dtype, 1 / 64, 0.02, 0.5)
        dtype = dtype or self.pick(T.I8, T.U8)
        zero = self.number(dtype, 0, 3, dtype.limits[0], risk=0)
        return self.elementwise("quantizelinear", x, scale, zero)

    def dequantize(self, x, scale=None):
        scale = scale or self.number(T.F32, 1 / 64, 0.02, 0.5, risk=0.3)
        zero = [self.number(x.shape.dtype, 0, 3, risk=0.1)] if self.chance(0.6) else []
        return self.leak(self.elementwise("dequantizelinear", x, scale, *zero))


@pattern
def neutral_constants(d):
    """The reciprocal shows the sign of a zero."""
    dtype = d.float_type()
    x = d.given(np.array([0.0, -0.0, 0.7, -3, *(d.hostile(dtype) for _ in "1234")], dtype.numpy))
    for _ in d.some(2, 1):
        name = d.pick("add", "add", "sub", "mul", "div", "pow")
        usual = {"add": (0.0, -0.0), "sub": (0.0, -0.0), "pow": (1, 2, 3)}.get(name, (1, 1, -1, 0))
        x = d.elementwise(name, x, d.number(dtype, *usual, risk=0))
    return [x, d("recip", x)]


@pattern
def absorbing_constants(d):
    """No pass has a rule such as x * 0 -> 0, but a backend or a driver may."""
    dtype, names = d.float_type(), ("add", "sub", "mul", "div", "min", "max")
    x = d.given(
        np.array([0, -0.7, NAN, INF, -INF, *(d.hostile(dtype) for _ in "123")], dtype.numpy)
    )
    others = [x, *(d.number(dtype, 0, 0, INF, -INF, NAN) for _ in "123")]
    return [d.elementwise(d.pick(*names), *d.random.sample([x, y], 2)) for y in others]


@pattern
def small_identities(d):
    x = d.input(T.F32, 3, 1, 8)
    chosen = d.elementwise("where", d.literal(np.array(d.chance(0.5))), x, d.input(T.F32, 8))
    curve = d("erf", d.apply("div", chosen, d.number(T.F32, 2**0.5, 2**0.5, 3)))
    return [curve, d(d.pick("reduce_max", "reduce_sum"), x, axes=d.pick([1], [2, 1], [-1]))]


@pattern
def integer_offsets(d):
    x = d.input(dtype := d.pick(T.I8, T.U8, T.I32), 3, 8)
    for _ in d.some(3, 2):
        x = d.apply(d.pick("add", "sub"), x, d.constant(dtype, *d.pick((), (8,), (3, 1)), risk=0.5))
    return x


@pattern
def converts(d):
    types = (T.F32, T.F32, T.F16, T.BF16, T.I32, T.I8, T.U8, T.BOOL)
    x = d.input(d.pick(*types), 48, risk=1)
    for _ in d.some(3, 2):
        x = d.leak(d("convert", x, target_type=d.pick(*types)))
    return x


def movement(d, x):
    """One operator that moves the elements of an image."""
    dtype, lens = x.shape.dtype, x.shape.lens
    match d.pick("transpose", "reshape", "slice", "pad", "concat", "gather", "pooling", "pooling"):
        case "transpose":
            return d.transpose(x, d.random.sample(range(4), 4))
        case "reshape":
            return d.reshape(x, d.random.sample(lens, 4))
        case "slice":
            axis = d.pick(*range(4))
            return d("slice", x, axes=[axis], starts=[lens[axis] // 2], ends=[lens[axis]])
        case "pad":
            fill = d.number(dtype, 0, 1, risk=0.5).literal.item()
            return d("pad", x, pads=[0, 0, 1, 0, 0, 0, 0, 2], value=fill)
        case "concat":
            return d("concat", x, d.input(dtype, *lens), axis=d.pick(1, 3))
        case "gather":
            rows = np.arange(lens[3], dtype=np.int32)[:: d.pick(1, -1, 2)]
            spread = (2, len(rows)) if d.chance(0.3) else rows.shape
            taken = d("gather", x, d.broadcast(d.literal(rows), spread), axis=3)
            return d.reshape(taken, (*lens[:3], -1))
    taps = [min(n, d.pick(2, 2, 9)) for n in lens[2:]]
    return d(
        "pooling", x, mode="max", lengths=taps, padding=[(k - 1) * d.chance(0.3) for k in taps]
    )


@pattern
def moves_between_types(d):
    stored = d.input(d.pick(T.F32, T.F32, T.F16, T.I8, T.U8), 1, 3, 4, 6)
    x = d.dequantize(stored) if stored.shape.dtype.is_integer else d.convert(stored, T.F32)
    for _ in d.some(3):
        x = d.leak(movement(d, x))
    return d.quantize(x) if d.chance(0.7) else d.convert(x, d.pick(T.F16, T.BF16, T.F32))


@pattern
def views(d):
    x, y = (d.input(T.F32, 2, d.pick(0, 3, 3), 4) for _ in "xy")
    joined = d("concat", x, y, d.input(T.F32, 2, 2, 4), axis=1)
    part = d("slice", joined, axes=[1], starts=[d.pick(0, 1)], ends=[d.pick(2, 3, 5)])
    turned = d.transpose(part, [2, 0, 1])
    spread = d.reshape(turned, (4, 1, 2, -1) if d.chance(0.8) else (2, 2, 2, -1))
    return [d.transpose(spread, d.random.sample(range(4), 4)), d("relu", x)]


def convolve(d, x, weights_of):
    channels, taps = x.shape.lens[1], [d.pick(1, 2, 3), d.pick(1, 2, 3, 4, 7)]
    geometry = {"stride": [d.pick(1, 2), d.pick(1, 2, 2, 3)], "padding": [d.pick(0, 1)] * 2}
    return d.leak(d("convolution", x, weights_of(4, channels, *taps), **geometry))


@pattern
def convolution(d):
    dtype = d.float_type()
    x = d.input(dtype, 1, d.pick(1, 1, 3, 8), 4, 12)
    if d.chance(0.3):
        pads = [0, d.chance(0.2), 1, 0, 0, 0, 0, 2]
        x = d("pad", x, pads=list(map(int, pads)), value=d.pick(0, 0, 0, -0.0, 1))
    x = convolve(d, x, lambda *lens: d.constant(dtype, *lens, risk=0.3))
    for _ in d.some(3):
        lens = d.pick((4, 1, 1), (4, 1, 1), (4, 1, 1), (), x.shape.lens[-1:])
        x = d.apply(
            d.pick("add", "sub", "mul", "mul", "div"), x, d.constant(dtype, *lens, risk=0.4)
        )
    if d.chance(0.15):
        return d("pooling", x, mode=d.pick("max", "average"), lengths=x.shape.lens[2:])
    return x


@pattern
def convolution_of_one_window(d):
    dtype, window = d.float_type(), (d.pick(3, 8), d.pick(1, 2), d.pick(1, 3))
    x = d.input(dtype, 2, *window[:2], window[2] + d.chance(0.2))
    return d("convolution", x, d.constant(dtype, 4, *window), padding=[0, int(d.chance(0.2))])


@pattern
def upsampled_convolution(d):
    """Its image holds no infinity, which taps of opposite signs would make NaN only if apart."""
    dtype, times = d.float_type(), [d.pick(1, 2, 2), d.pick(2, 2, 3)]
    image = d.values(dtype, (1, 2, 16, 1, 16, 1), spoiled=False)
    image.flat[d.random.randrange(image.size)] = NAN
    repeated = d.broadcast(d.given(image), (1, 2, 16, times[0], 16, times[1]))
    x = d.leak(d.reshape(repeated, (1, 2, 16 * times[0], -1)))
    weights = d.constant(dtype, 4, 2, d.pick(1, 3, 3, 5), d.pick(2, 3, 3, 4), risk=0.1)
    geometry = {"padding": [d.pick(0, 1, 1, 2) for _ in "1234"], "stride": [d.pick(1, 1, 1, 2), 1]}
    y = d.leak(d("convolution", x, weights, **geometry))
    return d.apply("add", y, d.constant(dtype, *d.pick((4, 1, 1), (4, 1, 1), y.shape.lens[-1:])))


@pattern
def dots_of_one_matrix(d):
    dtype, results = d.float_type(), []
    x = d.input(dtype, *d.pick((), (2,)), 6, 5)
    for _ in d.some(3, 2):
        weights = d.constant(dtype, 5, width := d.pick(4, 6))
        y = d("dot", x, d.broadcast(weights, (*x.shape.lens[:-2], 5, width)))
        for name in ("add", "mul", d.pick("sub", "div", "max")):
            y = d.apply(name, y, d.constant(dtype, width, risk=0.3)) if d.chance(0.4) else y
        results.append(d("dot", y, d.input(dtype, *x.shape.lens[:-2], width, 2, risk=0)))
    return results


@pattern
def outer_product(d):
    dtype = d.float_type()
    product = d("dot", d.input(dtype, 2, 5, 1), d.input(dtype, 2, 1, 3))
    return d.swap_last(d.leak(product)) if d.chance(0.7) else product


@pattern
def quantized_product(d):
    far = d.number(T.F32, 1e20, 1e-21) if d.chance(0.2) else None  # Its square is out of range.

    def weights(*lens):
        stored = d.constant(d.pick(T.I8, T.U8), *lens, risk=0.5)
        by_axis = d.constant(T.F32, *d.pick(lens[-1:], (lens[0], *[1] * (len(lens) - 1))))
        return d.dequantize(stored, far or (by_axis if d.chance(0.5) else None))

    lens, byte = d.pick((5, 6), (1, 3, 4, 8)), d.pick(T.I8, T.U8)
    values = d.values(byte, lens, spoiled=True)
    values[..., 0, :] = 0
    stored = d.quantize(d.input(T.F32, *lens), byte) if d.chance(0.3) else d.given(values)
    if len(lens) == 4:
        x = convolve(d, d.dequantize(stored, far), weights)
    elif d.chance(0.8):
        x = d("dot", d.dequantize(stored, far), weights(6, 4))
    else:
        x = d.dequantize(d("quant_dot", stored, d.constant(T.I8, 6, 4)))
    x = d.apply("add", x, d.constant(T.F32, *(4, 1, 1)[: len(lens) - 1])) if d.chance(0.5) else x
    x = d("relu", x) if d.chance(0.3) else x
    return d.quantize(x) if d.chance(0.4) else x


def score_step(d, scores):
    dtype, (*_, rows, keys) = scores.shape.dtype, scores.shape.lens
    lowest = dtype.limits[0]
    fill = d.number(dtype, -INF, lowest, -1e4, -1e4, -3, risk=0.1)
    shown = np.array([d.chance(0.6) for _ in range(rows * keys)]).reshape(rows, keys)
    shown[:, -1] = False  # Like a cache's unused row.
    shown[0] &= d.chance(0.6)
    match d.pick("scale", "scale", "where", "where", "filled", "bias", "mask", "floor"):
        case "scale":
            return d.apply(d.pick("mul", "div"), scores, d.number(dtype, 0.35, 0.35, 2.8, -1))
        case "where":
            return d.leak(d.elementwise("where", d.given(shown), scores, fill))
        case "filled":
            hidden = d("not", d.given(shown)) if d.chance(0.5) else d.given(~shown)
            return d.leak(d.elementwise("where", hidden, fill, scores))
        case "bias":
            bias = d.input(dtype, keys, risk=0.3) if d.chance(0.8) else d.number(dtype, 0)
            return d.apply(d.pick("add", "sub"), scores, bias)
        case "mask":
            return d.apply(
                "add", scores, d.given(np.where(shown, 0, fill.literal).astype(dtype.numpy))
            )
    return d.apply("max", scores, d.number(dtype, lowest, -1))


@pattern
def attention(d):
    dtype, keys = d.float_type(), d.pick(3, 5, 17)
    heads = d.pick(4, 4, 2)
    q = d.input(dtype, 4, 3, 8, risk=0.3)
    k, v = (d.values(dtype, (heads, keys, 8), d.chance(risk)) for risk in (0.2, 0.1))
    k[0, -1, 0] = d.hostile(dtype)
    k, v = (
        d.reshape(d.broadcast(d.given(x[:, None]), (heads, 4 // heads, keys, 8)), (4, keys, 8))
        for x in (k, v)
    )
    q, k = (d.apply("mul", x, d.number(dtype, 0.6, 4)) if d.chance(0.2) else x for x in (q, k))
    if d.chance(0.15):
        k = d.swap_last(d.reshape(d.swap_last(d.reshape(k, (2, 2, keys, 8))), (4, 8, keys)))
    scores = d.leak(d("dot", q, d.swap_last(k)))
    scores = d.widen(scores) if d.chance(0.5) else scores
    for _ in d.some(4):
        scores = score_step(d, scores)
    weights = d.leak(d("softmax", scores, axis=d.pick(-1, -1, -1, -1, -1, -2)))
    if d.chance(0.25):
        weights = d.elementwise("where", d("isnan", weights), d.pick(0, 0, 0, 1), weights)
    return d("dot", d.convert(weights, dtype), v)


@pattern
def long_concat(d):
    dtype, axis, count = d.float_type(), d.pick(0, 1), d.pick(15, 16, 20)
    x, names = d.input(dtype, 6, 6), d.pick(["mul"], ["div"], ["sub"], ["add"] * 16 + ["mul"])
    parts = []
    for i in range(count):
        start = d.pick(*range(5))
        part = d("slice", x, axes=[axis], starts=[start], ends=[start + d.pick(1, 1, 2)])
        constant = d.constant(dtype, *d.pick((), (), part.shape.lens), risk=0.1)
        parts.append(d.elementwise(names[i % len(names)], part, constant))
    return d("concat", *parts, axis=axis)


@pattern
def long_reduction(d):
    x, copies = d.values(d.float_type(), (2, 64), spoiled=True), 4097 if d.chance(0.1) else 2
    repeated = d.reshape(d.broadcast(d.given(x[:, None]), (2, copies, 64)), (2, -1))
    return d(d.pick("reduce_max", "reduce_min", "reduce_mean"), repeated, axes=[1])


@pattern
def group_norm(d):
    dtype, side = d.float_type(), d.pick(3, 8, 8, 9, 65)
    x = d("convolution", d.input(dtype, 2, 1, side, side, risk=0.4), d.constant(dtype, 8, 1, 1, 1))
    rows = d.leak(d.reshape(x, (2, d.pick(1, 2, 2, 3 if side == 3 else 4), -1)))
    centred = d.leak(d.elementwise("sub", rows, d("reduce_mean", rows, axes=[2])))
    spread = d(
        d.pick("reduce_mean", "reduce_mean", "reduce_max"), d("mul", centred, centred), axes=[2]
    )
    scaled = d.apply("mul", centred, d.constant(dtype, *d.pick((), (rows.shape.lens[1], 1))))
    return [d.reshape(scaled, x.shape.lens), spread]

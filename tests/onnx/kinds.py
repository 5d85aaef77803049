"""Seeded random nodes, one generator for each kind of trap. Each gives a model and its inputs."""

import numpy as np

from tests.onnx.support import Fixed, single_node

KINDS = {}
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]


def kind(generator):
    KINDS[generator.__name__] = generator
    return generator


class Dice:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def int(self, low, high):
        return int(self.random.integers(low, high + 1))

    def ints(self, count, low, high):
        return [self.int(low, high) for _ in range(count)]

    def flag(self):
        return self.int(0, 1)

    def maybe(self, value):
        return self.pick(value, None)

    def floats(self, *lens):
        return self.random.standard_normal(lens, np.float32)

    def tensor(self, lowest_rank=1, shortest=1):
        return self.floats(*self.ints(self.int(lowest_rank, 4), shortest, 4))

    def axes(self, rank, count):
        return [int(a) - rank * self.flag() for a in self.random.permutation(rank)[:count]]

    def integers(self, dtype, *lens, low=None, high=None):
        info = np.iinfo(dtype)
        low, high = info.min if low is None else low, info.max if high is None else high
        return self.random.integers(low, high, lens, dtype, endpoint=True)

    def special(self, *lens):
        values = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.5, -2.5, 90, -90], np.float32)
        return self.random.choice(values, lens)

    def window(self, rank, dilate=True):
        taps = self.ints(rank, 1, 3)
        window = {"kernel_shape": taps, "strides": self.ints(rank, 1, 3)}
        if self.flag():
            return window | {"auto_pad": self.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
        pads = [self.int(0, k - 1) for k in taps * 2]
        return window | {"pads": pads} | ({"dilations": self.ints(rank, 1, 2)} if dilate else {})


@kind
def convolution_edges(d):
    rank, group, channels, filters = d.int(1, 3), d.int(1, 3), d.int(1, 2), d.int(1, 2)
    window, x = d.window(rank), d.floats(d.int(1, 2), group * channels, *d.ints(rank, 5, 7))
    weights = d.floats(group * filters, channels, *window["kernel_shape"])
    return single_node(
        "Conv", x, weights, d.maybe(d.floats(group * filters)), group=group, **window
    )


@kind
def transposed_convolution_edges(d):
    rank, group, channels, filters = d.int(1, 3), d.int(1, 2), d.int(1, 2), d.int(1, 2)
    window, x = d.window(rank), d.floats(d.int(1, 2), group * channels, *d.ints(rank, 4, 5))
    if "pads" in window:
        window["output_padding"] = [d.int(0, stride - 1) for stride in window["strides"]]
    else:
        window["strides"] = list(map(min, window["strides"], window["kernel_shape"]))
    weights = d.floats(group * channels, filters, *window["kernel_shape"])
    bias = d.maybe(d.floats(group * filters))
    return single_node("ConvTranspose", x, weights, bias, group=group, **window)


@kind
def pooling_edges(d):
    rank, op = d.int(1, 3), d.pick("MaxPool", "AveragePool", "LpPool")
    window = d.window(rank, dilate=op != "AveragePool")
    if "pads" in window:
        window["ceil_mode"] = d.flag()
    else:
        window["strides"] = list(map(min, window["strides"], window["kernel_shape"]))
    own = {
        "MaxPool": {"outputs": d.int(1, 2), "storage_order": d.flag()},
        "AveragePool": {"count_include_pad": d.flag()},
        "LpPool": {"p": d.int(1, 3)},
    }
    return single_node(op, d.floats(2, 2, *d.ints(rank, 5, 7)), **window, **own[op])


@kind
def slices(d):
    x = d.tensor(shortest=0)
    count = d.int(1, x.ndim)
    starts = [d.pick(d.int(-6, 6), d.int(-6, 6), 2**62, -(2**63)) for _ in range(count)]
    ends = [d.pick(d.int(-6, 6), d.int(-6, 6), 2**62, -(2**63)) for _ in range(count)]
    steps = [d.pick(1, 2, 3, -1, -2, -7) for _ in range(count)]
    if d.int(0, 3) == 0:
        return single_node("Slice", x, starts=starts, ends=ends, opset=9)
    return single_node("Slice", x, *map(Fixed, (starts, ends, d.axes(x.ndim, count), steps)))


@kind
def pads(d):
    x, mode = d.tensor(shortest=3), d.pick("constant", "reflect", "edge", "wrap")
    widths = d.ints(2 * x.ndim, -1 if mode in ("constant", "edge") else 0, 2)
    if mode != "wrap" and d.flag():
        return single_node("Pad", x, pads=widths, mode=mode, value=1.5, opset=7)
    return single_node("Pad", x, Fixed(widths), d.maybe(d.floats()), mode=mode)


@kind
def reductions_over_any_axes(d):
    names = ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp"]
    op, opset = f"Reduce{d.pick(*names)}", d.pick(11, 18)
    x = d.tensor(0, 1 if op == "ReduceMean" else d.flag())
    axes = d.axes(x.ndim, d.int(0, x.ndim))
    axes = axes if x.size else [axis % x.ndim for axis in axes]
    if opset == 11:
        return single_node(op, x, axes=axes or None, keepdims=d.flag(), opset=11)
    return single_node(op, x, Fixed(axes), keepdims=d.flag(), noop_with_empty_axes=d.flag())


@kind
def orders_with_ties(d):
    x = np.round(d.tensor())
    (axis,) = d.axes(x.ndim, 1)
    if d.flag():
        k = Fixed([d.int(1, x.shape[axis])])
        return single_node("TopK", x, k, axis=axis, largest=d.flag(), outputs=2)
    op = d.pick("ArgMax", "ArgMin")
    return single_node(op, x, axis=axis, keepdims=d.flag(), select_last_index=d.flag())


@kind
def scans(d):
    x = d.tensor()
    axis = Fixed(d.axes(x.ndim, 1)[0])
    return single_node("CumSum", x, axis, exclusive=d.flag(), reverse=d.flag())


@kind
def gathers_and_scatters(d):
    x, op = (
        d.tensor(),
        d.pick("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"),
    )
    (axis,) = d.axes(x.ndim, 1)
    span = {"low": -x.shape[axis], "high": x.shape[axis] - 1}
    reduction = d.pick("add", "mul", "min", "max")
    if op == "Gather":
        indices = d.integers(d.pick(np.int32, np.int64), *d.ints(d.int(0, 2), 0, 3), **span)
        return single_node(op, x, d.pick(indices, Fixed(indices)), axis=axis)
    if op.endswith("Elements"):
        indices = d.integers(np.int64, *(d.int(1, n) for n in x.shape), **span)
        if op == "GatherElements":
            return single_node(op, x, indices, axis=axis)
        return single_node(op, x, indices, d.floats(*indices.shape), axis=axis, reduction=reduction)
    batch = d.int(0, x.ndim - 1) if op == "GatherND" else 0
    depth, outer = d.int(batch + 1, x.ndim), [*x.shape[:batch], *d.ints(d.int(0, 2), 1, 3)]
    columns = [d.integers(np.int64, *outer, low=-n, high=n - 1) for n in x.shape[batch:depth]]
    if op == "GatherND":
        return single_node(op, x, np.stack(columns, -1), batch_dims=batch)
    updates = d.floats(*outer, *x.shape[depth:])
    return single_node(op, x, np.stack(columns, -1), updates, reduction=reduction)


@kind
def empty_and_rank_0_tensors(d):
    x = d.tensor(0, 0)
    other = d.floats(*(d.pick(n, 1) for n in x.shape[d.int(0, x.ndim) :]))
    options = [
        lambda: single_node(d.pick("Add", "Mul", "Max", "Less", "Sum", "Mean"), x, other),
        lambda: single_node("Where", x > 0, x, other),
        lambda: single_node(d.pick("Relu", "Shape", "Size", "Transpose", "Squeeze"), x),
        lambda: single_node("Flatten", x, axis=d.int(-x.ndim, x.ndim)),
        lambda: single_node("Unsqueeze", x, Fixed(d.axes(x.ndim + 2, 2))),
        lambda: single_node("Expand", other, Fixed(x.shape)),
        lambda: single_node("Tile", x[None], Fixed(d.ints(x.ndim + 1, 0, 2))),
        lambda: single_node("Concat", x[None][:0], x[None], x[None], axis=0),
        lambda: single_node("Reshape", x, Fixed(x.shape[::-1]), allowzero=1),
        lambda: single_node("MatMul", d.floats(2, k := d.int(0, 2)), d.floats(k, d.int(0, 2))),
    ]
    return d.pick(*options)()


@kind
def matrix_products(d):
    m, k, n = d.ints(3, 1, 4)
    if d.flag():
        a = d.pick((k,), (m, k), (2, m, k), (3, 1, m, k))
        return single_node("MatMul", d.floats(*a), d.floats(*d.pick((k,), (k, n), (2, k, n))))
    turn_a, turn_b = d.flag(), d.flag()
    a, b = d.floats(*((k, m) if turn_a else (m, k))), d.floats(*((n, k) if turn_b else (k, n)))
    c = d.maybe(d.floats(*d.pick((), (n,), (m, 1), (m, n))))
    return single_node(
        "Gemm", a, b, c, transA=turn_a, transB=turn_b, alpha=0.5, beta=d.pick(1.0, 2.0)
    )


@kind
def einsums(d):
    sizes = dict(zip("abcdE", d.ints(5, 1, 3), strict=True))
    terms = ["".join(d.pick(*sizes) for _ in range(d.int(1, 3))) for _ in range(d.int(1, 3))]
    dots = d.pick("", "...")
    kept = "".join(label for label in d.random.permutation(sorted({*"".join(terms)})) if d.flag())
    equation = ",".join(dots + term for term in terms) + d.pick("", f" -> {dots}{kept}")
    operands = [d.floats(*[d.pick(1, 2)][: len(dots)], *map(sizes.get, term)) for term in terms]
    return single_node("Einsum", *operands, equation=equation)


@kind
def integer_signs(d):
    dtype = d.pick(*INTEGERS)
    a, b = d.integers(dtype, 12), d.integers(dtype, 12, low=max(np.iinfo(dtype).min, -9), high=9)
    b[np.isin(b, (0, -1))] = 7
    op = d.pick("Div", "Mod", "Add", "Sub", "Mul", "Min", "Max", "Less", "GreaterOrEqual", "Cast")
    if op == "Cast":
        return single_node(op, a, to=d.pick(1, 2, 3, 4, 5, 6, 7, 9, 11, 12, 13))
    if op == "Mod":  # Small enough for a peer that takes the remainder in f64.
        return single_node(op, a >> max(a.itemsize * 8 - 40, 0), b, fmod=d.flag())
    return single_node(op, a, b)


@kind
def special_floats(d):
    x, y = d.special(24), d.special(24)
    binary = ["Add", "Mul", "Div", "Pow", "Min", "Max", "Equal", "LessOrEqual", "GreaterOrEqual"]
    unary = ["Abs", "Ceil", "Erf", "Exp", "IsInf", "IsNaN", "Log", "Reciprocal", "Round", "Sigmoid"]
    unary += ["Softplus", "Sqrt", "Tanh", "LeakyRelu", "Elu", "Selu", "Celu", "ThresholdedRelu"]
    return single_node(d.pick(*binary), x, y) if d.flag() else single_node(d.pick(*unary), x)


@kind
def old_opsets(d):
    x, channels = d.floats(2, 4, 3, 2), np.abs(d.floats(4))
    options = [
        lambda: single_node(d.pick("Softmax", "LogSoftmax", "Hardmax"), x, opset=d.pick(7, 11, 13)),
        lambda: single_node("Softmax", x, axis=d.int(-4, 3), opset=11),
        lambda: single_node("Clip", x, min=d.maybe(-0.5), max=d.maybe(0.5), opset=7),
        lambda: single_node("Split", x, axis=1, split=d.maybe([1, 3]), outputs=2, opset=7),
        lambda: single_node("Squeeze", x[:1, :1], axes=d.maybe([1]), opset=7),
        lambda: single_node("Unsqueeze", x, axes=[5, 0], opset=7),
        lambda: single_node("TopK", x, k=2, outputs=2, opset=7),
        lambda: single_node("Dropout", x, ratio=0.3, opset=7),
        lambda: single_node("LRN", x, size=d.pick(1, 3, 5), alpha=0.5, opset=7),
        lambda: single_node("BatchNormalization", x, *[channels] * 4, opset=d.pick(7, 9, 15)),
        lambda: single_node("BatchNormalization", x, *[np.abs(x[0])] * 4, spatial=0, opset=7),
        lambda: single_node("PRelu", x, x[0, :, :1, :1], opset=7),
        lambda: single_node("Scatter", x[0], np.ones((1, 3, 2), int), x[1, :1], opset=9),
        lambda: single_node(
            "Upsample", x, scales=[1, 1, 2.0, 2.5], mode=d.pick("nearest", "linear"), opset=7
        ),
        lambda: single_node(
            "Resize",
            x,
            Fixed([1, 1, d.pick(0.7, 1.5), 2.5], np.float32),
            mode=d.pick("nearest", "linear"),
            opset=10,
        ),
    ]
    return d.pick(*options)()


@kind
def resizes(d):
    x, mode = d.floats(1, 2, *d.ints(2, 3, 7)), d.pick("nearest", "linear", "cubic")
    transformations = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    attributes = {
        "mode": mode,
        "coordinate_transformation_mode": d.pick(*transformations, "half_pixel_symmetric"),
        "nearest_mode": d.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        "exclude_outside": d.flag() if mode == "cubic" else 0,
        "antialias": d.flag() if mode != "nearest" else 0,
    }
    if d.flag():
        scales = Fixed([1, 1, d.pick(0.5, 0.75, 2), d.pick(0.5, 1.25, 3)], np.float32)
        return single_node("Resize", x, None, scales, **attributes)
    return single_node("Resize", x, None, None, Fixed([1, 2, *d.ints(2, 1, 9)]), **attributes)


@kind
def samples_at_coordinates(d):
    if d.flag():
        rank = d.int(2, 3)
        return single_node(
            "GridSample",
            d.floats(2, 2, *d.ints(rank, 2, 4)),
            d.floats(2, *d.ints(rank, 1, 3), rank),
            mode=d.pick("nearest", "linear", *["cubic"] * (rank == 2)),
            padding_mode=d.pick("zeros", "border", "reflection"),
            align_corners=d.flag(),
        )
    corners = d.floats(3, 2) * 3 + 2
    return single_node(
        "RoiAlign",
        d.floats(2, 2, 6, 7),
        np.hstack([corners, corners + np.abs(d.floats(3, 2)) * 8]),
        np.array([1, 0, 1]),
        mode=d.pick("avg", "max"),
        output_height=2,
        output_width=d.int(1, 3),
        sampling_ratio=d.int(0, 2),
        spatial_scale=d.pick(0.5, 1.0),
        opset=d.pick(10, 16),
    )


@kind
def recurrences(d):
    op, gates = d.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4))
    direction = d.pick("forward", "reverse", "bidirectional")
    ways, steps, batch, hidden = 1 + (direction == "bidirectional"), d.pick(1, 3, 40), 2, 3
    inputs = [
        d.floats(steps, batch, 2),
        d.floats(ways, gates * hidden, 2),
        d.floats(ways, gates * hidden, hidden) / 3,
        d.maybe(d.floats(ways, 2 * gates * hidden)),
        d.maybe(d.integers(np.int32, batch, low=1, high=steps)),
        d.maybe(d.floats(ways, batch, hidden)),
    ]
    own = {"outputs": 2, "clip": d.maybe(0.8)}
    if op == "LSTM":
        inputs += [d.maybe(d.floats(ways, batch, hidden)), d.maybe(d.floats(ways, 3 * hidden))]
        own |= {"outputs": 3, "input_forget": d.flag()}
    elif op == "GRU":
        own["linear_before_reset"] = d.flag()
    else:
        own |= {"activations": ["HardSigmoid"] * ways} if d.flag() else {}
        own |= {"activation_alpha": [0.3] * ways, "activation_beta": [0.4] * ways}
    return single_node(op, *inputs, direction=direction, hidden_size=hidden, **own)


@kind
def quantized_products(d):
    def scale(*lens):
        return np.asarray(2.0 ** d.integers(np.int8, *lens, low=-7, high=-5), np.float32)

    signed, op = d.flag(), d.pick("MatMulInteger", "QLinearMatMul", "ConvInteger", "QLinearConv")
    first, second = (np.int8, np.int8) if signed else (np.uint8, d.pick(np.uint8, np.int8))
    if "MatMul" in op:
        a, b, window = d.integers(first, *d.pick((3, 5), (2, 3, 5))), (5, 4), {}
    else:
        window = d.window(2) | {"group": d.int(1, 2)}
        a, b = d.integers(first, 1, 4, 5, 6), (4, 4 // window["group"], *window["kernel_shape"])
    # Without VNNI, onnxruntime saturates a pair of u8 by i8 products at 16 bits.
    b = d.integers(second, *b, low=max(np.iinfo(second).min, -60), high=60)
    each = d.pick((), (4,)) if "MatMul" in op else ()
    a_zero, b_zero = d.integers(first), d.integers(second, *each, low=0, high=9)
    if op.endswith("Integer"):
        return single_node(op, a, b, d.maybe(a_zero), d.maybe(b_zero), **window)
    inputs = [a, scale(), a_zero, b, scale(*each), b_zero, scale(), d.integers(first)]
    bias = [d.maybe(d.integers(np.int32, 4, low=-999, high=999))] if window else []
    return single_node(op, *inputs, *bias, **window)


@kind
def quantizations(d):
    x, dtype = d.floats(3, 5, 4) * 50, d.pick(np.uint8, np.int8, np.uint16, np.int16)
    (axis,), block = d.axes(3, 1), d.pick(0, 0, 2)
    blocks = [-(-n // 2) if a == axis % 3 else n for a, n in enumerate(x.shape)]
    lens = blocks if block else d.pick([], [x.shape[axis]])
    scale, zero = np.abs(d.floats(*lens)) + np.float32(0.1), d.integers(dtype, *lens)
    op, given = d.pick(("QuantizeLinear", x), ("DequantizeLinear", d.integers(dtype, *x.shape)))
    if d.int(0, 4) == 0:
        return single_node("DynamicQuantizeLinear", d.pick(x, np.abs(x), x * 0), outputs=3)
    return single_node(op, given, scale, d.maybe(zero), axis=axis, block_size=block)


@kind
def lengths_that_depend_on_data(d):
    x = np.round(d.tensor()) + np.float32(0)
    (axis,), op = d.axes(x.ndim, 1), d.pick("NonZero", "Compress", "Unique", "NonMaxSuppression")
    if op == "NonZero":
        return single_node(op, x * d.int(0, 3))
    if op == "Compress":
        return single_node(op, x, d.floats(d.int(1, x.shape[axis])) > 0, axis=d.maybe(axis))
    if op == "Unique":
        return single_node(op, x, axis=d.maybe(axis), sorted=d.flag(), outputs=4)
    limits = [np.array(d.int(0, 9)), np.float32(d.pick(0, 0.1, 0.5)), d.maybe(np.float32(0.2))]
    limits[0] = d.pick(limits[0], Fixed(limits[0]))
    boxes, scores = np.abs(d.floats(2, 7, 4)), d.floats(2, d.int(1, 3), 7)
    return single_node(op, boxes, scores, *limits, center_point_box=d.flag())


@kind
def fused_layers(d):
    x, skip, (gamma, beta, bias) = d.floats(2, 3, 8), d.floats(2, 3, 8), d.floats(3, 8)
    words, segments = d.integers(np.int32, 2, 2, 3, low=0, high=1)
    mask = (np.arange(3) < [[2], [3]]).astype(np.int32)
    with_sum = {"outputs": ["y", "", "", "sum"], "epsilon": 1e-5}
    tables = [d.floats(4, 8) for _ in range(3)]
    op, inputs, attributes = d.pick(
        ("Gelu", [x], {}),
        ("BiasGelu", [x, bias], {}),
        ("FastGelu", [x, d.maybe(bias)], {}),
        ("QuickGelu", [x], {"alpha": d.maybe(1.0)}),
        ("SkipLayerNormalization", [x, skip, gamma, d.maybe(beta), d.maybe(bias)], with_sum),
        ("SkipSimplifiedLayerNormalization", [x, skip, gamma, d.maybe(bias)], with_sum),
        (
            "EmbedLayerNormalization",
            [words, segments, *tables, gamma, beta, mask, d.maybe(words + 1)],
            {"outputs": 3},
        ),
        ("FusedMatMul", [x, skip], {d.pick("transA", "transB"): 1, "alpha": 0.3}),
        ("FusedMatMul", [x, skip], {"transBatchA": 1, "transBatchB": 1, "transB": 1}),
        (
            "FusedGemm",
            [x[0], skip[0]],
            {"transA": 1, "activation": "LeakyRelu", "activation_alpha": 0.2},
        ),
        (
            "FusedConv",
            [x[None], d.floats(8, 2, 1, 2), bias],
            {"activation": d.pick("Clip", "HardSigmoid"), "activation_params": [0.1, 0.6]},
        ),
    )
    return single_node(op, *inputs, domain="com.microsoft", **attributes)


@kind
def fused_attention(d):
    tokens, past = d.int(1, 3), d.pick(0, 2)
    keys, causal = tokens + past, d.flag()
    ends = d.integers(np.int32, 2, low=1, high=keys)
    padding = (np.arange(keys) < ends[:, None]).astype(np.int32)
    mask = d.pick(None, ends, padding, padding[:, None].repeat(tokens, 1))
    bias, score_bias = d.floats(24), d.maybe(d.floats(d.int(1, 2), d.int(1, 2), tokens, keys))
    cache = d.floats(2, 2, 2, past, 4)
    common = {"num_heads": 2, "unidirectional": causal, "scale": d.maybe(0.3)}
    if d.flag():
        inputs = [d.floats(2, tokens, 6), d.floats(6, 24) / 2, bias, mask]
        inputs += [cache] if past else [None, score_bias]
        return single_node(
            "Attention", *inputs, domain="com.microsoft", outputs=1 + bool(past), **common
        )
    inputs = [*d.floats(3, 2, tokens, 8), d.maybe(bias), mask, score_bias, *(cache if past else ())]
    return single_node(
        "MultiHeadAttention", *inputs, domain="com.microsoft", outputs=3 if past else 1, **common
    )


@kind
def fused_extras(d):
    microsoft = {"domain": "com.microsoft"}
    match d.int(0, 2):
        case 0:
            op = d.pick("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
            return single_node(op, *d.floats(2, 2, 3, 8), d.floats(8), outputs=4, **microsoft)
        case 1:
            mask = np.int32([2, 3, 0, 3, 6, 0, 3, 6])
            inputs = [*d.floats(3, 2, 3, 8), None, mask]
            return single_node("MultiHeadAttention", *inputs, num_heads=2, **microsoft)
    beams = d.maybe(d.integers(np.int32, 2, 2, 6, low=0, high=1))
    inputs = [*d.floats(3, 4, 1, 8), None, None, None, *d.floats(2, 4, 2, 6, 4)]
    inputs += [Fixed([d.int(1, 5)], np.int32), beams]
    return single_node("MultiHeadAttention", *inputs, num_heads=2, outputs=3, **microsoft)


@kind
def quantized_lstm(d):
    direction, dtype = d.pick("forward", "reverse", "bidirectional"), d.pick(np.int8, np.uint8)
    count = 1 + (direction == "bidirectional")
    lens, zero = d.pick([count], [count, 12]), 0 if dtype is np.int8 else 60
    weights = [
        Fixed(d.integers(dtype, count, n, 12, low=zero - 60, high=zero + 60)) for n in (5, 3)
    ]
    coding = [Fixed(abs(d.floats(*lens)) / 60), Fixed(np.full(lens, zero, dtype))]
    return single_node(
        "DynamicQuantizeLSTM",
        *(d.floats(3, 2, 5), *weights, d.maybe(d.floats(count, 24)), None),
        *(d.maybe(d.floats(count, 2, 3)), None, None, *coding, *coding),
        domain="com.microsoft",
        outputs=3,
        direction=direction,
        hidden_size=3,
    )


@kind
def rotary_and_grouped_attention(d):
    cos, sin = d.floats(2, 12, 8)
    if d.int(0, 2) == 0:
        x = d.pick(d.floats(2, 3, 32), d.floats(2, 2, 3, 16))
        positions = d.pick(np.array([4]), d.integers(np.int64, 2, 3, low=0, high=11))
        partly = d.pick({}, {"rotary_embedding_dim": 8, "num_heads": 2})
        tables = (cos[:, :4], sin[:, :4]) if partly else (cos, sin)
        return single_node(
            "RotaryEmbedding",
            x,
            positions,
            *tables,
            domain="com.microsoft",
            interleaved=d.flag(),
            **partly,
        )
    batch, tokens, used = d.pick((2, 4, 0), (2, 1, 5), (1, 3, 2))
    total, room = used + tokens, d.pick(used, 9)
    last = np.array([total - 1, total - 1 - (tokens == 1)][:batch], np.int32)
    q, (k, v) = d.floats(batch, tokens, 64), d.floats(2, batch, tokens, 32)
    rotary = d.flag()
    return single_node(
        "GroupQueryAttention",
        *d.pick([q, k, v], [np.concatenate([q, k, v], 2), None, None]),
        *(d.floats(2, batch, 2, room, 16) if room else [None, None]),
        last,
        np.array(total, np.int32),
        *([cos, sin] if rotary else []),
        domain="com.microsoft",
        outputs=3,
        num_heads=4,
        kv_num_heads=2,
        do_rotary=rotary,
        rotary_interleaved=d.flag(),
        local_window_size=d.pick(-1, 2),
        softcap=d.pick(0.0, 2.0),
    )

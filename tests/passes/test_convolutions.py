"""Folding into convolutions, their layout, and thin ones."""

import pytest

import dotfuse as df
from dotfuse.pipelines.pipeline import optimization_passes
from tests.dims.test_rewrites import fused_at
from tests.onnx.support import text_model
from tests.passes.networks import Network, residual_network
from tests.passes.support import GPU, fused, mlir_ops, operators, optimized, roots


def convolution_of(program):
    (found,) = (x for x in program.get_main_module() if x.name == "convolution")
    return found


def test_a_batch_norm_becomes_a_bias():
    net = Network()
    biased = net.elementwise("add", net.convolve(net.input(1, 4, 5, 5), 6, 3), net.weights(6, 1, 1))
    counts = operators(optimized(net.finish(net.batch_norm(biased))))
    assert (counts["add"], counts["sub"], counts["mul"]) == (1, 0, 0)


@pytest.mark.parametrize("case", ["shared", "by column", "f16"])
def test_a_scale_that_cannot_fold(case):
    net = Network("f16" if case == "f16" else "f32")
    y = net.convolve(net.input(1, 4, 6, 6), 6)
    scaled = net.elementwise("mul", y, net.weights(*((6,) if case == "by column" else (6, 1, 1))))
    assert operators(optimized(net.finish(scaled, *[y] * (case == "shared"))))["mul"] == 1


@pytest.mark.parametrize(
    ("pads", "value", "folds"),
    [
        ([0, 0, 1, 0, 0, 0, 2, 3], 0, True),
        ([0, 0, 1, 0, 0, 0, 2, 3], 1, False),
        ([0, 1, 1, 0, 0, 0, 0, 0], 0, False),
    ],
)
def test_pads(pads, value, folds):
    net = Network()
    padded = net("pad", net.input(1, 4, 5, 5), pads=pads, value=value)
    assert ("pad" not in operators(optimized(net.finish(net.convolve(padded, 6, 3))))) == folds


def test_a_pad_folds_across_a_transpose():
    net = Network()
    padded = net("pad", net.input(1, 5, 5, 4), pads=[0, 1, 1, 0] * 2)
    y = net.convolve(net.transpose(padded, [0, 3, 1, 2]), 6, 3)
    assert roots(fused(net.finish(y))) == ["convolution"]


def shuffle(net, x):
    groups = net.transpose(net.reshape(x, (2, 2, 4, 5, 6)), [0, 2, 1, 3, 4])
    return net.reshape(groups, x.shape.lens)


BETWEEN = {
    "arithmetic": lambda net, x: net.elementwise("mul", net("gelu", x), net.weights(8, 1, 1)),
    "concat": lambda net, x: net("concat", x, net("relu", x), axis=1),
    "pad": lambda net, x: net("pad", x, pads=[0, 1, 2, 0, 0, 0, 0, 3], value=1),
    "slice": lambda net, x: net("slice", x, axes=[1, -1], starts=[2, 1], ends=[6, 4]),
    "gather": lambda net, x: net("gather", x, net.input(7, dtype="i32"), axis=2),
    "softmax": lambda net, x: net("softmax", x, axis=1),
    "gate": lambda net, x: net.elementwise(
        "mul", x, net.convolve(net("reduce_mean", x, axes=[2, 3]), 8)
    ),
    "pooling": lambda net, x: net("pooling", x, lengths=[2, 2]),
    "tokens": lambda net, x: net.reshape(
        net.transpose(net.norm(net.transpose(net.reshape(x, (2, 8, 30)), [0, 2, 1])), [0, 2, 1]),
        x.shape.lens,
    ),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_transposes_cancel_between_convolutions(name):
    net = Network()
    x = BETWEEN[name](net, net.convolve(net.input(2, 4, 5, 6), 8))
    assert operators(optimized(net.finish(net.convolve(x, 3, 3))))["transpose"] == 2


def test_a_residual_that_starts_as_an_input_becomes_channels_last():
    net = Network()
    x = net("relu", net.input(2, 8, 5, 6))
    for _ in range(3):
        x = net("add", x, net.convolve(x, 8))
    assert operators(optimized(net.finish(x)))["transpose"] == 2


@pytest.mark.parametrize("group", [1, 2])
def test_a_vocoder_keeps_its_channels_last(group):
    model = text_model(
        f"""
        vocoder (float[1, 4, frames] x, float[4, {4 // group}, 8] up, float[4, 4, 3] w) => (y) {{
            wide = ConvTranspose<strides = [4], pads = [2, 2], group = {group}>(x, up)
            residual = Conv<pads = [1, 1]>(wide, w)
            sum = Add(residual, wide)
            mean = ReduceMean<axes = [2]>(sum)
            centred = Sub(sum, mean)
            y = Conv(centred, w)
        }}""",
        opset=17,
    )
    main = optimized(df.parse_onnx(model)).get_main_module()
    moved = [x.shape for x in main if x.name == "transpose" and x.shape.is_open]
    assert len(moved) == 2 + (group > 1), moved


def test_a_channel_shuffle_moves_only_channels_and_needs_no_dispatch():
    net = Network()
    program = net.finish(net.convolve(shuffle(net, net.convolve(net.input(2, 4, 5, 6), 8)), 3))
    assert roots(fused(program)) == ["pointwise", "convolution", "convolution"]


@pytest.mark.parametrize(
    ("channels", "size", "stride", "padding", "weights", "strides"),
    [
        (3, 7, 2, 3, (4, 7, 1, 24), (2, 1)),
        (3, 16, 16, 0, (4, 16, 1, 48), (16, 1)),
        (1, 3, 1, 1, (4, 3, 3, 8), (1, 1)),
        (5, 3, 2, 0, (4, 3, 1, 16), (2, 1)),
        (3, 4, 2, 1, (4, 4, 2, 8), (2, 1)),
        (3, 1, 2, 0, (4, 1, 1, 8), (2, 2)),
        (8, 3, 2, 1, (4, 3, 3, 8), (2, 2)),
    ],
)
def test_thin_convolutions_get_whole_vectors(channels, size, stride, padding, weights, strides):
    net = Network()
    x, kernel = net.input(2, channels, 33, 36), net.weights(4, channels, size, size)
    program = net.finish(net("convolution", x, kernel, stride=[stride] * 2, padding=[padding] * 2))
    found = convolution_of(optimized(program, GPU))
    assert (found.inputs[1].shape.lens, found.op.stride) == (weights, strides)
    assert roots(fused(program, GPU)) == ["pointwise", "convolution"]
    assert convolution_of(optimized(program)).inputs[1].shape.lens[-1] == channels


def test_a_residual_network_is_one_mlir_op_a_layer():
    program = fused(residual_network(), GPU)
    body = ["pooling", *["convolution"] * 5, "reduce_mean", "dot"]
    assert roots(program) == ["pointwise", "convolution", *body]
    assert not any("transpose" in operators(op.modules[0]) for op in mlir_ops(program)[1:])


def upsampled(net, x, times):
    """One axis at a time, as the importer spells it."""
    for axis, count in enumerate(times, start=2):
        before, after = x.shape.lens[: axis + 1], x.shape.lens[axis + 1 :]
        spread = net.broadcast(net.reshape(x, (*before, 1, *after)), (*before, count, *after))
        x = net.reshape(spread, (*before[:-1], before[-1] * count, *after))
    return x


@pytest.mark.parametrize(
    ("side", "times", "size", "weights"),
    [
        (16, (2, 2), 3, (32, 2, 2, 8)),
        (16, (4, 2), 5, (64, 2, 3, 8)),
        (16, (1, 2), 3, (16, 3, 2, 8)),
        (16, (4, 4), 3, (8, 3, 3, 8)),
        (8, (2, 2), 3, (8, 3, 3, 8)),
    ],
)
def test_an_upsampled_image_is_convolved_by_phases(side, times, size, weights):
    net = Network()
    program = net.finish(net.convolve(upsampled(net, net.input(1, 8, side, side), times), 8, size))
    assert convolution_of(optimized(program, GPU)).inputs[1].shape.lens == weights
    assert convolution_of(optimized(program)).inputs[1].shape.lens == (8, size, size, 8)


def test_an_upsampling_of_open_size_needs_no_dispatch():
    net, (height, width) = Network(), (df.Dim(min=1, typical=32, name=name) for name in "hw")
    x = net.convolve(net.input(1, 8, height, width), 8)
    y = net.elementwise("add", net.convolve(upsampled(net, x, (2, 2)), 8, 3), net.weights(8, 1, 1))
    sizes = [{"h": 1, "w": 1}, {"h": 3, "w": 4}]
    program = fused_at(net.finish(net.convolve(net("relu", y), 8, 3)), sizes, GPU)
    assert roots(program) == ["pointwise", *["convolution"] * 3]


def test_a_convolution_of_one_pixel_is_a_dot():
    net = Network()
    squeezed = net.convolve(net("reduce_mean", net.input(1, 16, 4, 4), axes=[2, 3]), 6)
    program = net.finish(net.convolve(net("relu", squeezed), 16))
    assert roots(fused(program, GPU)) == ["reduce_mean", "dot", "dot"]


def test_padding_of_open_width_is_left_open():
    net, n = Network("f16"), df.Dim(min=1, typical=1 << 20, name="n")
    x, padding = net.input(1, 8, n), [n % 2, 0]
    first, second = (net("convolution", x, net.weights(8, 8, 1), padding=padding) for _ in "ab")
    lowered = df.lower(net.finish(net("add", first, second)), arch="sm_90")
    assert roots(lowered.program).count("convolution") == 2


@pytest.mark.parametrize(
    ("side", "channels", "size", "padded"),
    [
        (64, 180, 3, 192),
        (64, 130, 3, 136),
        (128, 131, 1, 136),
        (128, 180, 1, 180),
        (8, 180, 3, 180),
    ],
)
def test_a_large_convolution_gets_whole_words_of_channels(side, channels, size, padded):
    net = Network("f16")
    program = net.finish(net.convolve(net.input(1, channels, side, side), 128, size))
    program.apply(optimization_passes(GPU))
    assert {x.shape.lens[-1] for x in convolution_of(program).inputs} == {padded}

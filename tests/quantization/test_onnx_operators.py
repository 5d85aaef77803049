"""Quantized ONNX operators against onnxruntime, as imported and after the passes."""

import numpy as np
import pytest
from onnx import helper

from dotfuse.dialects.onnx import parse_onnx
from tests.onnx.support import Fixed, peer, single_node
from tests.passes.support import GPU, fused, mlir_ops, operators, roots

RANDOM = np.random.default_rng(0)


def u8(*lens):
    return RANDOM.integers(0, 256, lens, np.uint8)


def i8(*lens):
    """Small enough that onnxruntime's 16-bit partial sums cannot saturate."""
    return RANDOM.integers(-63, 64, lens, np.int8)


def f32(*lens):
    return RANDOM.standard_normal(lens, np.float32)


def scales(*lens, size=0.02):
    return Fixed(RANDOM.uniform(size, 2 * size, lens).astype(np.float32))


def coded(x, size=0.02):
    """A tensor with a scale and a zero point."""
    return x, *coding(getattr(x, "array", x).dtype, size)


def coding(dtype=np.uint8, size=0.02):
    return scales(size=size), Fixed(np.array(120 if dtype == np.uint8 else -9, dtype))


def ms(op, *inputs, **attributes):
    return single_node(op, *inputs, domain="com.microsoft", **attributes)


def nbits(depth, bits, zeros=None, bias=None):
    blocks = -(-depth // 16)
    weights = Fixed(u8(6, blocks, 2 * bits)), scales(6 * blocks)
    attributes = {"K": depth, "N": 6, "bits": bits, "block_size": 16}
    return ms("MatMulNBits", f32(2, 3, depth), *weights, zeros, None, bias, **attributes)


def softmax(opset):
    model, feed = ms(
        "QLinearSoftmax", *coded(u8(2, 3, 4)), np.float32(1 / 256), np.uint8(0), axis=1
    )
    model.graph.node[0].attribute.append(helper.make_attribute("opset", opset))
    return model, feed


def embedding():
    ids = [RANDOM.integers(0, n, (2, 5), np.int32) for n in (9, 2, 2)]
    stored = [Fixed(u8(*lens)) for lens in ((9, 8), (7, 8), (2, 8), (8,), (8,))]
    parameters = [x for column in zip(*(coding() for _ in stored), strict=True) for x in column]
    return ms("QEmbedLayerNormalization", *ids[:2], *stored, ids[2], *parameters, outputs=2)


BIAS = Fixed(RANDOM.integers(-999, 999, 6, np.int32))
CONVOLUTION = (Fixed(i8(6, 4, 3, 3)), scales(6), Fixed(np.zeros(6, np.int8)), *coding(size=1), BIAS)
MASK = np.array([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]], np.int32)
CASES = {
    "MatMulInteger": single_node("MatMulInteger", u8(2, 3, 8), u8(8, 6), u8(), Fixed(u8(6))),
    "MatMulInteger batched": single_node("MatMulInteger", i8(2, 3, 8), i8(2, 8, 6), i8(), i8()),
    "ConvInteger": single_node(
        "ConvInteger", u8(2, 4, 5, 6), Fixed(u8(6, 2, 3, 3)), u8(), u8(), pads=[1, 0, 2, 1], group=2
    ),
    "QLinearConv": single_node("QLinearConv", *coded(u8(2, 4, 6, 6)), *CONVOLUTION, pads=[1] * 4),
    "QLinearConv channels_last": ms(
        "QLinearConv", *coded(u8(2, 6, 5, 4)), *CONVOLUTION, channels_last=1, strides=[2, 2]
    ),
    "QLinearAdd": ms("QLinearAdd", *coded(u8(3, 8)), *coded(u8(8)), *coding(size=0.04)),
    "QLinearMul": ms("QLinearMul", *coded(i8(3, 8)), *coded(i8(3, 1)), *coding(np.int8)),
    "QLinearSigmoid": ms("QLinearSigmoid", *coded(u8(3, 8)), *coding(size=0.005)),
    "QLinearLeakyRelu": ms("QLinearLeakyRelu", *coded(u8(3, 8)), *coding(), alpha=0.3),
    "QLinearSoftmax 11": softmax(11),
    "QLinearSoftmax 13": softmax(13),
    **{
        f"{op} {last}": ms(op, *coded(u8(2, 4, 5, 6)), *coding(), channels_last=last, **window)
        for last in (0, 1)
        for op, window in [
            ("QLinearGlobalAveragePool", {}),
            ("QLinearAveragePool", {"kernel_shape": [2, 3], "pads": [1, 1, 0, 1]}),
        ]
    },
    "QLinearConcat": ms("QLinearConcat", *coding(), *coded(u8(2, 3)), *coded(u8(2, 5)), axis=-1),
    "QLinearWhere": ms("QLinearWhere", f32(8) > 0, *coded(u8(8)), *coded(u8(8)), *coding()),
    "QGemm": ms(
        "QGemm", *coded(u8(3, 8)), *coded(Fixed(i8(6, 8))), BIAS, *coding(size=0.2), transB=1
    ),
    "QGemm to float": ms(
        "QGemm", *coded(u8(8, 3)), i8(8, 6), scales(6), Fixed(i8(6)), BIAS, alpha=0.5, transA=1
    ),
    "MatMulIntegerToFloat": ms(
        "MatMulIntegerToFloat", u8(2, 3, 8), i8(8, 6), scales(), scales(6), u8(), i8(6), f32(6)
    ),
    "DynamicQuantizeMatMul": ms(
        "DynamicQuantizeMatMul", f32(2, 3, 8), Fixed(i8(8, 6)), scales(6), None, f32(6)
    ),
    "QAttention": ms(
        "QAttention",
        *(u8(2, 5, 8), Fixed(i8(8, 24)), f32(24), scales(size=0.01), scales(size=0.01)),
        *(MASK, np.uint8(128), np.int8(3)),
        num_heads=2,
    ),
    "QEmbedLayerNormalization": embedding(),
    "MatMulNBits": nbits(32, 4),
    "MatMulNBits zeros": nbits(40, 4, Fixed(u8(6 * 2)), f32(6)),
    "MatMulNBits float zeros": nbits(32, 4, scales(6, 2, size=4)),
    "MatMulNBits 8": nbits(32, 8, Fixed(u8(6, 2))),
    "MatMulNBits 2": nbits(32, 2),
    "GatherBlockQuantized": ms(
        "GatherBlockQuantized",
        *(Fixed(u8(5, 24)), np.array([[4, 0], [-1, 2]]), scales(5, 3), Fixed(u8(5, 2))),
        block_size=16,
    ),
    "GatherBlockQuantized 8": ms(
        "GatherBlockQuantized", Fixed(u8(5, 32)), np.array([3]), scales(5, 2), block_size=16, bits=8
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_onnxruntime(name):
    model, feed = CASES[name]
    program = parse_onnx(model)
    for got, want in zip(program.eval(feed), peer(model).run(None, feed), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.itemsize == 1:  # A tie may round either way.
            difference = np.abs(got.astype(int) - want)
            assert difference.max() <= 1 and difference.mean() < 0.1 and len(np.unique(want)) > 3
        elif want.dtype == np.int32:
            np.testing.assert_array_equal(got, want)
        else:
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
    for step in (x for op in mlir_ops(fused(program, GPU, inputs=feed)) for x in op.modules[0]):
        if step.name.startswith("quant_"):
            assert [str(x.shape.dtype) for x in step.inputs] == ["i8", "i8"]


@pytest.mark.parametrize("name", ["MatMulNBits", "MatMulNBits zeros"])
def test_four_bit_weights_are_decoded_inside_the_dot(name):
    program = fused(parse_onnx(CASES[name][0]))
    assert roots(program) == ["dot"]
    assert operators(mlir_ops(program)[0].modules[0])["dequantizelinear"] == 1


def test_the_zero_points_of_a_convolution_fold_into_constants():
    program = fused(parse_onnx(CASES["QLinearConv"][0]))
    assert roots(program) == ["pointwise", "quant_convolution"]

"""Types of fewer than 8 bits, powers of two, and the weights that are stored in them."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import dotfuse as df
from dotfuse import DType
from dotfuse.dialects.onnx.ops.packed import FORMATS
from dotfuse.dialects.onnx.tensors import type_code
from tests.onnx.conformance import Case, assert_all_pass
from tests.onnx.support import Fixed, peer, single_node, text_model
from tests.support import assert_close, require, slow

RANDOM = np.random.default_rng(0)
PACKED = [dtype for dtype in DType if dtype is not DType.TUPLE and dtype.bits < 8]


def codes(dtype, *lens):
    return RANDOM.integers(0, 2**dtype.bits, lens, np.uint8).view(dtype.numpy)


def with_weights(text, **weights):
    model = text_model(text, 25, domains=', "com.microsoft": 1')
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def bytes_of_weights(executable):
    return len(executable._archive.read_member("weights.bin"))


@pytest.mark.parametrize("dtype", PACKED, ids=str)
def test_external_data_is_unpacked(dtype, tmp_path):
    values = codes(dtype, 3, 7)
    model, _ = single_node("Identity", Fixed(values), opset=28)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    assert df.parse_onnx(tmp_path / "model.onnx").eval()[0].tobytes() == values.tobytes()


def test_casts_to_a_power_of_two(any_target):
    cases = []
    powers, factors = np.array([-127, -126, -3, 0, 126]), np.array([1, 1.01, 1.49, 1.5, 1.99])
    carries = {"up": factors > 1, "down": factors >= 2, "nearest": factors >= 1.5}
    for kind in (np.float32, np.float64):
        x = np.outer(2.0**powers, factors).astype(kind)
        beyond = np.array([0, 2.0**-130, 2.0**127 * 1.2, np.inf, np.nan], kind)
        for mode, saturate in (("up", 1), ("down", 0), ("nearest", 0)):
            inside = np.add.outer(powers + 127, carries[mode]).astype(np.uint8)
            outside = np.uint8([0, 0, 254, 254, 255] if saturate else [255] * 5)
            want = np.vstack([inside, outside]).view(DType.F8E8M0.numpy)
            attributes = {"to": type_code(DType.F8E8M0), "round_mode": mode, "saturate": saturate}
            node = single_node("Cast", np.vstack([x, beyond]), opset=24, **attributes)
            cases.append(Case(f"{kind.__name__} {mode}", *node, [want], 0, 0))
    assert_all_pass(cases, any_target)


@pytest.mark.parametrize("dtype", [DType.F4E2M1, slow(DType.I2)], ids=str)
def test_a_blocked_weight_stays_packed(dtype, target):
    weights = codes(dtype, 1024, 1024)
    scales = RANDOM.integers(120, 130, (32, 1024), np.uint8).view(DType.F8E8M0.numpy)
    model = with_weights(
        """g (float[n, 1024] x) => (y) {
            real = DequantizeLinear <axis = 0, block_size = 32, output_dtype = 1> (w, scales)
            y = MatMul (x, real) }""",
        w=weights,
        scales=scales,
    )
    program = df.parse_onnx(model)
    executable = df.compile(program, target)
    real = weights.astype(np.float32) * scales.astype(np.float32).repeat(32, 0)
    for rows in (1, 37):
        x = RANDOM.standard_normal((rows, 1024), np.float32)
        assert_close(executable.run({"x": x})[0], x @ real)
    assert bytes_of_weights(executable) < 0.65 * weights.size


@pytest.mark.parametrize("bits", [4, slow(8)])
def test_a_quantized_table_that_is_tied_is_stored_once(bits, target):
    model = with_weights(
        f"""g (int64[2, 1] ids) => (y) {{
            table = Reshape (w, lens)
            x = com.microsoft.GatherBlockQuantized <bits = {bits}, block_size = 64>
                (table, ids, scales, zeros)
            y = com.microsoft.MatMulNBits <bits = {bits}, block_size = 64, K = 256, N = 4096>
                (x, w, scales, zeros) }}""",
        w=codes(DType.U8, 4096, 4, 8 * bits),
        lens=np.int64([4096, -1]),
        scales=RANDOM.random((4096, 4), np.float32),
        zeros=codes(DType.U8, 4096, bits // 2),
    )
    executable, ids = df.compile(df.parse_onnx(model), target), {"ids": np.int64([[7], [-2]])}
    assert_close(executable.run(ids)[0], peer(model).run(None, ids)[0])
    assert bytes_of_weights(executable) < 1.7 * 4096 * 256 * bits / 8


@pytest.mark.skipif(not onnx.defs.has("DequantizePacked"), reason="onnx is older")
@pytest.mark.parametrize("where", ["ref", slow("cpu"), slow("vulkan")])
def test_packed_formats_decode_as_onnx_defines(where):
    if where != "ref":
        require(where)
    cases = []
    for name, (numbers, size, _) in FORMATS.items():
        payload = codes(DType.U8, 6 * size) & 0xBF  # No scale is infinite or NaN.
        model, feed = single_node(
            "DequantizePacked", payload, opset=29, format=name, shape=[3, 2 * numbers]
        )
        cases.append(Case(name, model, feed, ReferenceEvaluator(model).run(None, feed), 1e-4, 1e-5))
    assert_all_pass(cases, where)


@pytest.mark.parametrize(
    "use", ["add(x, x)", "dot(x, x)", "reduce_sum[axes={0}](x)", "prefix_scan_sum[axis=0](x)"]
)
def test_powers_of_two_take_no_arithmetic(use):
    with pytest.raises(df.InputError, match="is not defined on f8e8m0"):
        df.parse_text(f"x = @param:x -> f8e8m0[2,2]\ny = {use}")

"""Constant weights on the CPU: streamed, decoded from 4 or 8 bits, and packed once."""

import re

import numpy as np
import pytest
from onnx import helper, numpy_helper

import dotfuse as df
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering.kernels.cpu.quantized import Quantized
from dotfuse.lowering.kernels.problem import Product
from dotfuse.lowering.kernels.schedule import constant_parameters
from dotfuse.pipelines.backends import ARCHITECTURES
from tests.kernels.support import assert_scheduled
from tests.kernels.test_cpu import add_dot
from tests.kernels.test_products import with_epilogue
from tests.passes.support import fused, mlir_ops
from tests.support import Cases, relative_error, require


def integers(kind, *lens):
    dtype = DType.of(kind)
    lowest, highest = dtype.limits
    drawn = np.random.default_rng(lens).integers(lowest, highest, lens, endpoint=True)
    return drawn.astype(dtype.numpy)


def decoded(build, kind, lens, shared, dtype="f32", zero=True):
    """Dequantized integers, with scales and zero points of the lengths `shared`."""
    scale = np.random.default_rng(0).uniform(1, 2, shared) / DType.of(kind).limits[1] / 8
    parts = [integers(kind, *lens), np.asarray(scale).astype(DType.of(dtype).numpy)]
    parts += [np.asarray(integers(kind, *shared))] if zero else []
    return build.elementwise("dequantizelinear", *map(build.literal, parts))


def add_product(cases, label, rows, weights):
    *batch, depth, _ = weights.shape.lens
    x = cases.random(weights.shape.dtype.value, *batch, rows, depth)
    cases.add(f"{label}, {rows} rows", with_epilogue(cases, cases.build("dot", x, weights)))


def add_blocked(cases, kind, rows, columns, blocks, block, **options):
    weights = decoded(cases.build, kind, (blocks, block, columns), (blocks, 1, columns), **options)
    matrix = cases.build.reshape(weights, (blocks * block, columns))
    add_product(cases, f"{kind} in {blocks} blocks of {block}", rows, matrix)


def few_and_many_rows():
    cases = Cases()
    add_dot(cases, "f32", 1, 75, 131)
    add_blocked(cases, "u4", 1, 75, 11, 16)
    add_blocked(cases, "u4", 7, 75, 19, 8)
    add_blocked(cases, "i8", 2, 40, 3, 12)
    return cases


def test_streamed_and_staged_weights():
    cases = few_and_many_rows()
    add_dot(cases, "f16", 2, 19, 809, transposed=True)
    add_dot(cases, "f32", 1, 5, 3)
    add_blocked(cases, "i4", 2, 130, 2, 32, dtype="f16", zero=False)
    add_blocked(cases, "u4", 1, 9, 3, 6)  # A word holds parts of two blocks.
    build = cases.build
    by_channel = build.transpose(decoded(build, "u8", (21, 148), (21, 1)), [1, 0])
    add_product(cases, "by channel", 8, by_channel)
    add_product(cases, "by tensor", 1, decoded(build, "i8", (2, 16, 21), ()))
    assert_scheduled(cases, "cpu")


@pytest.mark.parametrize("rows", [1, 3])
def test_a_weight_at_its_zero_point_is_exactly_zero(rows):
    cases, stored = Cases(), np.full((32, 16), 9, DType.U4.numpy)
    stored[1] = np.arange(16)
    x = np.zeros((rows, 32), np.float32)
    x[:, :3] = 1e30, 1, -3e29
    parts = stored, np.float32(np.arange(1, 17)), stored[0] + np.zeros(16, stored.dtype)
    weights = cases.build.elementwise("dequantizelinear", *map(cases.build.literal, parts))
    cases.add("dot", cases.build("dot", cases.given(x), weights))
    (got,) = df.compile(cases.program, "cpu").run(cases.inputs)
    np.testing.assert_array_equal(got[0], (np.arange(16) - 9) * np.arange(1, 17))


@pytest.mark.slow
@pytest.mark.parametrize("portable", [False, True])
def test_8_bit_weights_on_every_target(target, portable):
    cases = Cases()
    add_blocked(cases, "u8", 1, 64, 2, 32)
    add_product(cases, "by channel", 20, decoded(cases.build, "i8", (48, 40), (40,), "f16"))
    cases.check(target, portable=portable)


@pytest.mark.parametrize(("is_exact", "size"), [(True, 2), (False, 4)])
def test_a_decoder_stores_f32_weights_in_bf16_only_if_that_is_exact(is_exact, size, tmp_path):
    weights = np.random.default_rng(0).normal(size=(409, 1000)).astype(DType.BF16.numpy)
    table = weights.T.astype(np.float32, order="C")
    table[-1, -1] *= 1 if is_exact else 1 + 2**-20
    program = df.Program()
    main, new = program.get_main_module(), df.Dim(1, 8, name="new")
    build, ids = df.Builder(main), main.add_parameter("ids", df.Shape("i32", [new]))
    past = main.add_parameter("past", df.Shape("i32", [df.Dim(name="held")]))
    rows = build.elementwise("div", build("gather", build.literal(table), ids), 3)
    logits = build("dot", rows, build.literal(table.T))
    main.add_return([logits, build("concat", past, ids, axis=0)], ["logits", "present"])
    df.keep_state(program, {"present": "past"})
    executable = df.compile(program, "cpu")
    executable.save(path := tmp_path / "model.vmfb")
    assert size < path.stat().st_size / table.size < size + 0.6
    state = executable.new_state()
    for tokens in ([999, 0, 5], [77]):
        (got,) = executable.run({"ids": np.int32(tokens)}, state=state)
        assert relative_error(got, table[tokens].astype(float) / 3 @ table.T) < 1e-6


def weight_only(form):
    """A model of 64 inputs and 24 outputs, as quantizers of weights write it."""
    node, lens = helper.make_node, {"blocks": (2, 24), "nbits": (48,)}.get(form, (24,))
    stored = {"rows": (24, 64), "nbits": (24, 2, 32)}.get(form, (64, 24))
    nodes = {
        "columns": [node("DequantizeLinear", "qsz", "w", axis=1), node("MatMul", "xw", "y")],
        "rows": [node("DequantizeLinear", "qsz", "w", axis=0), node("Gemm", "xw", "y", transB=1)],
        "blocks": [
            node("DequantizeLinear", "qsz", "w", axis=0, block_size=32),
            node("MatMul", "xw", "y"),
        ],
        "nbits": [
            node(
                "MatMulNBits",
                "xqsz",
                "y",
                domain="com.microsoft",
                K=64,
                N=24,
                bits=8,
                block_size=32,
            )
        ],
    }[form]
    scale = np.random.default_rng(0).uniform(1e-3, 2e-3, lens).astype(np.float32)
    arrays = map(
        numpy_helper.from_array, (integers("u8", *stored), scale, integers("u8", *lens)), "qsz"
    )
    x, y = (helper.make_tensor_value_info(name, 1, [1, n]) for name, n in (("x", 64), ("y", 24)))
    graph = helper.make_graph(nodes, form, [x], [y], list(arrays))
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return df.parse_onnx(helper.make_model(graph, opset_imports=imports))


@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize(
    ("form", "block"), [("columns", 64), ("rows", 64), ("blocks", 32), ("nbits", 32)]
)
def test_8_bit_weights_of_onnx_are_decoded_inside_the_dot(form, block, fp16):
    df.quantize(program := weight_only(form), df.Precision(fp16=fp16))
    op = mlir_ops(fused(program, tolerance=1e-2 if fp16 else 1e-5))[-1]
    (dot,) = (value for value in op.modules[0] if value.name == "dot")
    weights = Quantized.of(Product.of(dot).b, constant_parameters(op, op.modules[0]))
    assert (weights.dtype, weights.block) == (DType.U8, block)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["x86-64", "x86-64-v3"])
def test_narrower_vectors(arch):
    if not ARCHITECTURES[arch].features <= require("cpu").features:
        pytest.skip(f"the host is not {arch}")
    assert_scheduled(few_and_many_rows(), "cpu", arch=arch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "expected"), [("x86-64-v4", r"vsubps.*zmm"), ("arm64", r"fsub\sv")]
)
def test_weights_are_decoded_in_vectors(arch, expected):
    assert re.search(expected, df.read_stage(few_and_many_rows().program, "asm", "cpu", arch=arch))

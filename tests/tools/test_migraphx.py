"""Scripts that were written for MIGraphX."""

import numpy as np
import onnx
import pytest

import dotfuse as df
import dotfuse.migraphx as migraphx
from tests.tools.support import BIAS, embed, embedding_model

A = np.arange(6, dtype=np.float32).reshape(2, 3) - 2
REF = migraphx.get_target("ref")


def evaluate(step, *arrays):
    p = migraphx.program()
    m = p.get_main_module()
    literals = [m.add_literal(array) for array in arrays]
    is_macro = isinstance(step, migraphx.macro)
    m.add_return(m.add_macro(step, literals) if is_macro else [m.add_instruction(step, literals)])
    p.compile(REF)
    return np.array(p.run({})[-1])


@pytest.fixture
def model(tmp_path):
    onnx.save(embedding_model(), tmp_path / "model.onnx")
    return str(tmp_path / "model.onnx")


def test_the_usual_script_parses_compiles_saves_loads_and_runs(model, tmp_path):
    p = migraphx.parse_onnx(model, map_input_dims={"ids": [2, 3]})
    p.compile(migraphx.get_target("gpu"), offload_copy=True)
    migraphx.save(p, str(tmp_path / "model.mxr"))
    ids = np.array([[1, 9, 3], [0, 2, 2]])
    params = {"ids": migraphx.argument(ids)}
    params[BIAS] = migraphx.generate_argument(p.get_parameter_shapes()[BIAS])
    for runnable in (p, migraphx.load(str(tmp_path / "model.mxr"))):
        assert runnable.is_compiled()
        assert runnable.get_parameter_names() == ["ids", BIAS]
        [result] = runnable.run(params)
        assert result.get_shape() == runnable.get_output_shapes()[0]
        np.testing.assert_allclose(np.array(result), embed(ids, np.array(params[BIAS])), atol=1e-5)


def test_dimensions_have_a_default(model):
    def lens(p):
        return p.get_parameter_shapes()["ids"].lens()

    five = migraphx.shape.dynamic_dimension(5, 5)
    assert lens(migraphx.parse_onnx(model)) == [1, 1]
    assert lens(migraphx.parse_onnx(model, default_dim_value=2, dim_params={"length": five})) == [
        2,
        5,
    ]
    content = embedding_model().SerializeToString()
    assert lens(migraphx.parse_onnx_buffer(content, map_dyn_input_dims={"ids": [five] * 2})) == [
        5,
        5,
    ]


def test_building_and_looking_at_a_program(capsys):
    p = migraphx.program()
    m = p.get_main_module()
    x = m.add_parameter("x", migraphx.shape(lens=[2, 3], type="float"))
    two = m.add_literal(np.float32(2))
    wide = m.add_instruction(migraphx.op("multibroadcast", out_lens=[2, 3]), [two])
    y = m.add_instruction(migraphx.op("mul"), [x, wide])
    m.add_return([x])
    m.replace_return([y, two])
    assert [ins.name() for ins in m] == ["@literal", "@param", "multibroadcast", "mul", "@return"]
    assert (y.inputs(), wide.outputs(), len({x, y.inputs()[0]})) == ([x, wide], [y], 1)
    assert wide.op().values() == {"out_lens": [2, 3]}
    assert repr(two.shape()) == "float_type, {1}, {0}"
    assert [result.tolist() for result in p.run({"x": A})] == [[-4, -2, 0, 2, 4, 6], [2]]
    p.print()
    assert "mul(x, @2)" in capsys.readouterr().out
    rebuilt = {}
    exec(p.to_py(), rebuilt)
    assert rebuilt["p"] == migraphx.load_buffer(migraphx.save_buffer(p)) == p != migraphx.program()


@pytest.mark.parametrize(
    ("options", "text", "holds"),
    [
        ({}, "float_type, {1}, {1}", "packed standard"),
        ({"type": "half", "lens": [2, 3]}, "half_type, {2, 3}, {3, 1}", "packed standard"),
        (
            {"lens": [2, 3], "permutation": [1, 0]},
            "float_type, {2, 3}, {1, 2}",
            "packed transposed",
        ),
        ({"lens": [2, 3], "strides": [0, 1]}, "float_type, {2, 3}, {0, 1}", "broadcasted"),
        (
            {"type": "int8_t", "lens": [4], "strides": [0]},
            "int8_type, {4}, {0}",
            "broadcasted scalar",
        ),
        (
            {"dyn_dims": [migraphx.shape.dynamic_dimension(*ends) for ends in ((1, 4), (3, 3))]},
            "dynamic, float_type, {[1..4], 3}",
            "dynamic",
        ),
    ],
)
def test_shapes(options, text, holds):
    s = migraphx.shape(**options)
    predicates = ("packed", "standard", "transposed", "broadcasted", "scalar", "dynamic")
    assert repr(s) == text
    assert " ".join(name for name in predicates if getattr(s, name)()) == holds


def test_arguments(tmp_path):
    borrowed = migraphx.argument(A.T)
    s = borrowed.get_shape()
    assert (s.lens(), s.strides(), s.bytes(), s.ndim()) == ([3, 2], [1, 3], 24, 2)
    assert s.type() == migraphx.shape.type_t.float_type == 2
    assert borrowed.data_ptr() == A.ctypes.data
    assert memoryview(borrowed).tolist() == A.T.tolist()
    assert (
        migraphx.create_argument(s, borrowed.tolist()) == borrowed != migraphx.fill_argument(s, 1)
    )
    migraphx.argument.save(borrowed, tmp_path / "a")
    assert migraphx.argument.load(tmp_path / "a") == migraphx.from_gpu(migraphx.to_gpu(borrowed))


def test_generated_arguments_are_the_numbers_that_migraphx_draws():
    floats = migraphx.generate_argument(migraphx.shape(lens=[8]))
    assert floats.tolist() == [0.4375, 0.75, 0.1875, 0.25, 0.25, 0.9375, -0.75, 0.375]
    integers = migraphx.generate_argument(migraphx.shape(type="int8", lens=[4]))
    assert integers.tolist() == [-7, -12, -3, -4]


@pytest.mark.parametrize(
    ("step", "arrays", "expected"),
    [
        (migraphx.op("greater"), (A, -A), np.float32(A > 0)),
        (migraphx.op("logical_and"), (A, A - 1), np.float32(A * (A - 1) != 0)),
        (migraphx.op("where"), (A, A * 0, A * 0 + 7), np.float32(7 * (A == 0))),
        (migraphx.op("add"), (np.float32(1), A[0, :1]), np.float32([-1])),
        (migraphx.op("convert", target_type=migraphx.shape.type_t.int8_type), (A,), np.int8(A)),
        (migraphx.op("reshape_lazy", dims=[-1]), (A,), A.ravel()),
        (
            migraphx.op(
                "pooling", mode=migraphx.op.pooling_mode.max, lengths=[2, 2], padding_mode=0
            ),
            (A[None, None],),
            np.float32([[[[2, 3]]]]),
        ),
        (migraphx.op("pad", mode="edge_pad", pads=[0, 1, 0, 0]), (A,), A[:, [0, 0, 1, 2]]),
        (migraphx.op("gathernd"), (A, np.int64([[1, 2]])), np.float32([3])),
        (
            migraphx.op("scatter_add", axis=1),
            (A, np.int64([[2], [0]]), A[:, :1]),
            np.float32([[-2, -1, -2], [2, 2, 3]]),
        ),
        (migraphx.macro("gemm", alpha=2, transB=True), (A, A), 2 * A @ A.T),
        (
            migraphx.macro("batchnorm", epsilon=0),
            (np.float32([[8]]), *np.float32([[2], [1], [2], [4]])),
            np.float32([[7]]),
        ),
        (migraphx.macro("einsum", equation="ij->j"), (A,), A.sum(0)),
        (migraphx.macro("tile", repeats=[2, 1]), (A,), np.tile(A, (2, 1))),
        (migraphx.macro("clip"), (A, np.float32(0), np.int32(2)), A.clip(0, 2)),
    ],
    ids=lambda value: value.name() if hasattr(value, "options") or hasattr(value, "values") else "",
)
def test_operators_and_macros_mean_what_they_do_there(step, arrays, expected):
    np.testing.assert_array_equal(evaluate(step, *arrays), expected, strict=True)


@pytest.mark.parametrize(
    ("quantize", "narrow"),
    [
        (lambda p, samples: migraphx.quantize_fp16(p), "f16"),
        (lambda p, samples: migraphx.quantize_bf16(p, ins_names=["dot"]), "bf16"),
        (lambda p, samples: migraphx.quantize_int8(p, REF, samples), "i8"),
        (lambda p, samples: migraphx.quantize_fp8(p, REF, samples), "f8e4m3fn"),
    ],
)
def test_quantizing(model, quantize, narrow):
    p = migraphx.parse_onnx(model, map_input_dims={"ids": [1, 10]})
    params = {"ids": np.arange(10)[None], BIAS: np.ones(4, np.float32)}
    quantize(p, [params])
    assert f"-> {narrow}[" in repr(p)
    np.testing.assert_allclose(np.array(p.run(params)[0]), embed(*params.values()), atol=0.2)


def test_autocast_makes_fp8_parameters_and_results_float():
    p = migraphx.program()
    m = p.get_main_module()
    x = m.add_parameter("x", migraphx.shape(type="fp8e4m3fn", lens=[2]))
    m.add_return([m.add_instruction(migraphx.op("neg"), [x])])
    migraphx.autocast_fp8(p)
    assert p.run({"x": np.float32([1, 1.1])})[0] == migraphx.argument(np.float32([-1, -1.125]))


def test_what_is_missing_is_refused_by_name():
    for name, call in {
        "TensorFlow": lambda: migraphx.parse_tf("model.pb"),
        "raw pointer": lambda: migraphx.argument_from_pointer(migraphx.shape(), 0),
        "HIP stream": lambda: migraphx.program().run_async({}, 0, "ihipStream_t"),
        "'multinomial'": lambda: evaluate(migraphx.op("multinomial"), A),
    }.items():
        with pytest.raises(df.UnsupportedError, match=name):
            call()

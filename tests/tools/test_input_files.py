"""Files as people have them give the same result as clean ones."""

from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

import dotfuse as df
from dotfuse.tools.arrays import read_arrays
from tests.ir.test_text import TENSOR_TYPES
from tests.tools.support import BIAS, embed

IDS, VALUES = np.array([[1, 9, 3], [0, 2, 2]]), np.float32([0.5, -1, 0, 2])


def save_npy(path, array):
    with Path(path).open("wb") as file:
        np.save(file, array)


def save_npz(path, **arrays):
    with Path(path).open("wb") as file:
        np.savez_compressed(file, **arrays)


def save_pb(path, array, name=""):
    Path(path).write_bytes(onnx.numpy_helper.from_array(array, name).SerializeToString())


def result(dotfuse, *arguments):
    return np.array(dotfuse("run --ref --json", *arguments).json["outputs"]["y"]["values"])


@pytest.mark.parametrize(
    ("path", "save"),
    [
        ("ids.npy", save_npy),
        ("IDS.NPY", save_npy),
        ('it\'s "my" 入力 a=b.npy', save_npy),
        ("fortran.npy", lambda path, ids: save_npy(path, np.asfortranarray(ids))),
        ("big-endian.npy", lambda path, ids: save_npy(path, ids.astype(">i8"))),
        ("narrow.npy", lambda path, ids: save_npy(path, ids.astype(np.int32))),
        ("unnamed.npz", lambda path, ids: save_npz(path, arr_0=ids)),
        ("SEVERAL.NPZ", lambda path, ids: save_npz(path, other=-ids, ids=ids)),
        ("input_0.pb", save_pb),
        ("ids.safetensors", lambda path, ids: save_file({"ids": ids}, path)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_tensor_for_a_named_input(dotfuse, path, save):
    save(path, IDS)
    save_npy("bias.npy", VALUES.astype(np.float64))
    got = result(dotfuse, "model.onnx", "--input", f"ids={path}", "--input", f"{BIAS}=bias.npy")
    np.testing.assert_allclose(got, embed(IDS, VALUES), atol=1e-5)


def test_files_that_name_their_tensors(dotfuse):
    Path("model.onnx").rename("My Model (1).ONNX")
    save_pb("0.pb", IDS, "ids")
    save_file({BIAS: VALUES.astype(ml_dtypes.bfloat16)}, "1.safetensors")
    got = result(dotfuse, "My Model (1).ONNX", "--input", "0.pb", "--input", "1.safetensors")
    np.testing.assert_allclose(got, embed(IDS, VALUES), atol=1e-5)


SUB_BYTE = ("i2", "u2", "i4", "u4", "f4e2m1", "f6e2m3", "f6e3m2")


@pytest.mark.parametrize("dtype", [x for x in TENSOR_TYPES if x.value not in SUB_BYTE], ids=str)
def test_safetensors_of_every_type(dtype, tmp_path):
    arrays = {str(lens): df.generate_argument(df.Shape(dtype, lens)) for lens in [(2, 3), (), (0,)]}
    save_file(arrays, tmp_path / "x.safetensors")
    for name, array in read_arrays(tmp_path / "x.safetensors").items():
        np.testing.assert_array_equal(array, arrays.pop(name), strict=True)
    assert not arrays


def test_a_valid_file_of_a_type_that_dotfuse_lacks_is_not_called_invalid(dotfuse):
    save_file({"x": VALUES.astype(np.complex64)}, "x.safetensors")
    save_pb("x.pb", VALUES.astype(np.complex64))
    for name in ("x.safetensors", "x.pb"):
        said = dotfuse("run layers.dfir --input", name, code=2).err
        assert f"error: {name}: the element type " in said and "is not supported" in said


@pytest.mark.parametrize("name", ["PROGRAM.DFIR", "program.txt"])
def test_text_from_windows_and_the_only_input_needs_no_name(dotfuse, name):
    text = 'x = @param:"入力 1" -> bf16[4]\r\ny = neg(x)\r\n@return[names={y}](y)\r\n'
    Path(name).write_bytes(text.encode("utf-8-sig"))
    save_npy("x.npy", VALUES.astype(ml_dtypes.bfloat16))
    assert result(dotfuse, name, "--input", "x.npy").tolist() == (-VALUES).tolist()


def test_outputs_keep_any_name_and_value(dotfuse):
    Path("p.dfir").write_text("""
        a = @literal{1.5, nan} -> f8e5m2[2]
        b = @literal{-3} -> i4[]
        @return[names={file, "../a b:0"}](a, b)""")
    outputs = dotfuse("run p.dfir --ref --json").json["outputs"]
    assert [found["values"] for found in outputs.values()] == [[1.5, "nan"], -3]
    dotfuse("run p.dfir --ref -o OUT.NPZ")
    with np.load("OUT.NPZ") as stored:
        np.testing.assert_equal(dict(stored), {"file": [1.5, np.nan], "../a b:0": -3})


def test_an_input_may_decide_a_shape(dotfuse):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18]>
        reshape (float[4] x, int64[2] lens) => (float[?, ?] y) { y = Reshape(x, lens) }""")
    onnx.save(model, "reshape.onnx")
    refusal = dotfuse("run reshape.onnx --ref", code=2).err
    assert "no --input for x, lens" in refusal and "'Reshape:y' computes the length" in refusal
    save_npz("in.npz", x=VALUES, lens=np.array([2, 2]))
    assert result(dotfuse, "reshape.onnx", "--input", "in.npz").tolist() == [[0.5, -1], [0, 2]]

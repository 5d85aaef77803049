"""Verifying the names in a compiled file, and verifying against outputs from outside."""

import sys

import numpy as np
import onnx
import pytest

import dotfuse as df
from tests.onnx.support import text_model
from tests.tools.support import BIAS, Plant, Target, embed, embedding_model

PAIR = """
    a = @param:{} -> {}[4]
    b = @param:{} -> {}[4]
    sum = add(a, b)
    product = mul(a, b)
    @return[names={{{}}}](sum, product)"""
INPUTS = {"ids": np.array([[1, 7, 3]]), BIAS: np.array([1, 2, 3, 4], np.float32)}


def pair(first="a", second="b", outputs="sum,product", dtype="f32"):
    return df.parse_text(PAIR.format(first, dtype, second, dtype, outputs))


@pytest.fixture(scope="module")
def compiled():
    return df.compile(pair(), "cpu")


@pytest.mark.parametrize(
    ("model", "complaint"),
    [
        (pair(outputs="product,sum"), "its outputs are sum, product, and should be product, sum"),
        (pair(outputs="sum,other"), "its outputs are sum, product, and should be sum, other"),
        (pair("b", "a"), "its inputs are a f32[4], b f32[4], and should be b f32[4], a f32[4]"),
        (pair(dtype="f16"), "its inputs are a f32[4], b f32[4], and should be a f16[4], b f16[4]"),
    ],
    ids=["swapped outputs", "renamed output", "swapped inputs", "input types"],
)
def test_a_file_must_have_the_models_names_in_the_models_order(compiled, model, complaint):
    assert df.verify(pair(), compiled=compiled).passed
    result = df.verify(model, compiled=compiled)
    assert not result.passed and complaint in str(result)


def test_a_pass_that_swaps_names_fails():
    class Swap:
        name = "swap"

        def apply(self, module):
            module.add_return(module.results, module.result_names[::-1])

    assert "its outputs are product, sum" in str(df.verify(pair(), Target((Swap(),), fuses=False)))


@pytest.fixture
def saved(dotfuse):
    """The right output of `model.onnx` for `in.npz`."""
    np.savez("in.npz", **INPUTS)
    return embed(*INPUTS.values())


@pytest.fixture
def wrong_importer(monkeypatch):
    """Imports Relu as Abs, so that the reference is as wrong as any target."""
    load = onnx.load_model_from_string

    def misread(content):
        model = load(content)
        model.graph.node[-1].op_type = "Abs"
        return model

    monkeypatch.setattr(onnx, "load_model_from_string", misread)


def test_saved_outputs_are_read_as_people_save_them(dotfuse, saved):
    np.savez("named.npz", y=saved, **INPUTS)
    np.savez("positional.npz", saved)
    np.save("double.npy", np.asfortranarray(saved.astype(">f8")))
    onnx.save_tensor(onnx.numpy_helper.from_array(saved), "output_0.pb")
    dotfuse("run model.onnx --ref --input in.npz -o run.npz")
    for file in ("named.npz", "positional.npz", "y=double.npy", "output_0.pb", "run.npz"):
        out = dotfuse(f"verify model.onnx --ref --input in.npz --against {file}").out
        assert "PASSED on ref against the saved outputs" in out


def test_outputs_are_matched_by_name(compiled):
    inputs = df.generate_inputs(pair())
    total, product = pair().eval(inputs)
    assert df.verify(pair(), compiled=compiled, against={"product": product, "sum": total}).passed
    assert not df.verify(pair(), compiled=compiled, against={"product": total, "sum": product})
    with pytest.raises(df.InputError, match="no output product in the saved outputs, only: sum"):
        df.verify(pair(), "ref", against={"sum": total})


def test_calibration_samples_are_read_once(compiled):
    model = df.parse_text(PAIR.replace("mul", "sub").format("a", "f32", "b", "f32", "sum,product"))
    inputs = df.generate_inputs(model)
    saved = dict(zip(model.get_output_names(), model.eval(inputs), strict=True))
    int8 = df.Precision(int8=True, calibration=iter([inputs]))
    result = df.verify(model, compiled=compiled, precision=int8, against=saved)
    assert "It differs from the reference too" in str(result)


@pytest.mark.parametrize("mode", ["", "--bisect", "--reduce"])
@pytest.mark.parametrize("against", ["onnxruntime", "y.npy"])
def test_an_outside_judge_sees_the_importers_fault(dotfuse, saved, wrong_importer, against, mode):
    np.save("y.npy", saved)
    dotfuse("verify model.onnx --ref --input in.npz")
    out = dotfuse(f"verify model.onnx --ref --input in.npz --against {against} {mode}", code=1).out
    assert "It agrees with the reference. So the model was imported wrongly" in out
    assert "Failure starts at" not in out


def test_a_search_still_finds_the_targets_fault():
    program = df.parse_onnx(embedding_model(), {"batch": 1, "length": 3})
    result = df.verify(program, Target((Plant("shift"),)), mode="bisect", against="onnxruntime")
    assert result.fault.instruction.origin == ("shift",)
    assert "It differs from the reference too" in str(result)


def test_onnxruntime_judges_every_shape_of_a_file(dotfuse, vmfb):
    record = dotfuse("verify model.onnx --json --against onnxruntime --compiled", vmfb).json
    assert [found["against"] for found in record["specializations"]] == ["onnxruntime"] * 2


def test_onnxruntime_gets_constant_inputs_and_external_data(tmp_path):
    model = text_model("""
        g (float[6] x, int64[2] lens) => (int64[2, n] found) {
            shifted = Add(x, w)
            matrix = Reshape(shifted, lens)
            found = NonZero(matrix)
        }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(6, np.float32), "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    for source, folder in ((tmp_path / "m.onnx", None), (model, tmp_path)):
        program = df.parse_onnx(source, input_values={"lens": [2, 3]}, data_folder=folder)
        result = df.verify(program, "ref", {"x": [0, -1, 2, -1, 4, 5]}, against="onnxruntime")
        assert result.passed and result.outputs[0].shape.lens == (2, 4)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("layers.dfir --against onnxruntime", "onnxruntime judges only a whole ONNX model"),
        ("model.onnx --input in.npz --trim 1 --against onnxruntime", "only a whole ONNX model"),
        ("layers.dfir --against absent.npz", "cannot read absent.npz"),
        ("layers.dfir --against in.npz", "there is no output y in the saved outputs"),
        ("layers.dfir --against in.npz --against onnxruntime", "either onnxruntime or files"),
        ("layers.dfir --against in.npz --ref-use-double", "leave out --ref-use-double"),
        ("model.onnx --dim batch=1 --dim length=2,3 --against in.npz", "are of one size"),
    ],
)
def test_what_cannot_judge_is_refused(dotfuse, saved, line, message):
    assert message in dotfuse(f"verify --ref {line}", code=2).err


def test_a_missing_onnxruntime_is_named(dotfuse, saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    err = dotfuse("verify model.onnx --ref --input in.npz --against onnxruntime", code=2).err
    assert "run `pip install onnxruntime`" in err


def test_a_model_that_onnxruntime_cannot_run_is_named():
    program = df.parse_onnx(text_model("g (bfloat16[2] x) => (bfloat16[2] y) { y = Neg(x) }"))
    with pytest.raises(df.InputError, match="onnxruntime cannot run this model"):
        df.verify(program, "ref", against="onnxruntime")

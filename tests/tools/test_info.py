"""`dotfuse info`, and the advice for a file or a folder that is not a model yet."""

import json
import re
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

from tests.tools.support import BIAS, embedding_model


def test_a_compiled_file_lists_each_function_and_what_it_needs(dotfuse, vmfb):
    out = dotfuse("info", vmfb).out
    assert re.findall(r"function (\w+)\nit takes\n  ids +(\S+) +indices below 10", out) == [
        ("main", "i64[2,3]"),
        ("main_1", "i64[2,5]"),
    ]
    record = dotfuse("info --json", vmfb).json
    assert record["specializations"][1] == {
        "function": "main_1",
        "inputs": {"ids": "i64[2,5]", BIAS: "f32[4]"},
        "outputs": {"y": "f32[2,5,4]"},
    }
    assert (record["kind"], record["target"], record["obstacle"]) == ("vmfb", "cpu", None)
    assert f"IREE's runtime {record['iree_release']}\n  a cpu device" in out
    assert out.endswith(f"it runs here on {record['runs_on']}\n")


def test_a_file_for_an_absent_device_is_described_with_the_reason(dotfuse):
    dotfuse("compile layers.dfir --arch gfx90a")
    record = dotfuse("info layers.vmfb --json").json
    if record["runs_on"]:
        pytest.skip("this machine has that device")
    out = dotfuse("info layers.vmfb").out
    assert "a rocm device like gfx90a" in out and f"cannot run here: {record['obstacle']}" in out


def test_an_onnx_model_lists_its_dimensions_operators_and_weights(dotfuse):
    onnx.save(
        embedding_model(), "big.onnx", save_as_external_data=True, location="w", size_threshold=0
    )
    record = dotfuse("info big.onnx --json").json
    assert record["specializations"][0]["outputs"] == {"y": "f32[batch,length,4]"}
    assert record["operators"] == {"Gather": 1, "MatMul": 1, "Add": 1, "Relu": 1}
    assert (record["opsets"], record["weight_files"]) == ({"ai.onnx": 18}, ["w"])
    out = dotfuse("info big.onnx").out
    assert "  batch is open: 0 or more, tuned for 1\n" in out and "its weights in w\n" in out
    assert "it gives\n  y  f32[4,8]\n" in dotfuse("info layers.dfir").out


def test_a_model_that_does_not_import_is_described_as_it_is_declared(dotfuse):
    model = embedding_model()
    model.graph.node[-1].op_type = "Invented"
    onnx.save(model, "odd.onnx")
    out = dotfuse("info odd.onnx").out
    assert "y  f32[batch,length,4]" in out
    assert re.search(r"it does not import as it is: .*\n +Invented", out)


@pytest.mark.parametrize(
    ("config", "task"),
    [
        ({"architectures": ["BertModel"]}, "feature-extraction"),
        ({"architectures": ["GPT2LMHeadModel"]}, "text-generation-with-past"),
        ({"architectures": ["ResNetForImageClassification"]}, "image-classification"),
        ({"architectures": 7, "is_encoder_decoder": True}, "text2text-generation-with-past"),
    ],
)
def test_a_hub_folder_or_its_weights_get_the_command_that_exports(dotfuse, config, task):
    (folder := Path("my model")).mkdir()
    (folder / "config.json").write_text(json.dumps(config), "utf-8-sig")
    save_file({"w": np.ones(2)}, folder / "model.safetensors")
    command = f"  optimum-cli export onnx --task {task} --model 'my model' 'my model/onnx'\n"
    for given in (folder, folder / "model.safetensors"):
        assert dotfuse("compile", given, code=2).err.endswith(command)
    (folder / "onnx").mkdir()
    Path("model.onnx").rename(folder / "onnx" / "model.onnx")
    assert dotfuse("run", folder, code=2).err.endswith("one:\n  'my model/onnx/model.onnx'\n")


@pytest.mark.parametrize("name", ["weights.safetensors", "renamed.onnx", "pytorch_model.bin"])
def test_weights_alone_are_known_by_their_content(dotfuse, name):
    if name.endswith(".bin"):
        with zipfile.ZipFile(name, "w") as archive:
            archive.writestr("pytorch_model/data.pkl", b"")
    else:
        save_file({"w": np.ones(2)}, name)
    error = dotfuse("info", name, code=2).err
    assert f"{name} is a checkpoint of weights" in error and "torch.onnx.export(" in error

"""What each page takes for granted: tiny models under the names that it uses, and variables.

Every page gets `model.onnx`, a sentence encoder. A function marked `@_before(page)` writes further
files, and may return further variables.
"""

import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

import dotfuse as df
from dotfuse.tools.cli import main
from tests.docs.pages import blocks
from tests.generation.folders import speller, tokenizer

_TOKENS = "int64[batch_size, sequence_length]"
IDS = np.array([[1, 5, 9, 2]])
MASK = np.ones_like(IDS)
INPUTS = {"input_ids": IDS, "attention_mask": MASK}
IMAGES = np.ones((1, 3, 224, 224), np.float32)
_SPECIAL = {}


def prepare(page):
    """Writes the page's files into the current folder, and gives its variables."""
    _encoder("model.onnx")
    usual = {"df": df, "program": df.parse_onnx("model.onnx"), "ids": IDS, "mask": MASK}
    return usual | (_SPECIAL.get(page, dict)() or {})


def _before(*pages):
    return lambda function: _SPECIAL.update(dict.fromkeys(pages, function))


def _save(path, text, **weights):
    model = onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 18]>' + text)
    for seed, (name, lens) in enumerate(weights.items()):
        values = df.generate_literal(df.Shape("f32", lens), seed)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)


def _encoder(path, *more_inputs):
    inputs = ", ".join(f"{_TOKENS} {x}" for x in ("input_ids", "attention_mask", *more_inputs))
    text = f"""g ({inputs}) => (float[batch_size, sequence_length, 8] last_hidden_state) {{
        rows = Gather(table, input_ids)
        ["/encoder/layer.0/output/dense/MatMul"] last_hidden_state = MatMul(rows, weights)
    }}"""
    _save(path, text, table=(258, 8), weights=(8, 8))


def _classifier(path):
    text = """g (float[batch_size, 3, 224, 224] pixel_values) => (float[batch_size, 3] logits) {
        pooled = GlobalAveragePool(pixel_values)
        logits = Flatten(pooled)
    }"""
    _save(path, text)


def _decoder(path):
    text = f"""g ({_TOKENS} input_ids, int64[batch_size, total] attention_mask,
            float[batch_size, past_sequence_length, 8] "past_key_values.0.key")
        => (float[batch_size, sequence_length, 258] logits,
            float[batch_size, all, 8] "present.0.key") {{
        rows = Gather(table, input_ids)
        "present.0.key" = Concat<axis = 1>("past_key_values.0.key", rows)
        logits = MatMul(rows, weights)
    }}"""
    _save(path, text, table=(258, 8), weights=(8, 258))


def _compile(flags):
    assert main(["compile", "-q", *shlex.split(flags)]) == 0


def _language_model(folder):
    speller(Path(folder))
    _decoder(f"{folder}/onnx/model.onnx")


@_before("README.md")
def _():
    np.savez("inputs.npz", **INPUTS)


@_before("tutorial.md", "guide-shapes.md")
def _():
    _encoder("minilm/onnx/model.onnx", "token_type_ids")
    Path("minilm/tokenizer.json").write_text(json.dumps(tokenizer()))


@_before("guide-generation.md")
def _():
    _language_model("smollm2")


@_before("guide-wrong-result.md")
def _():
    Path("model.dfir").write_text(blocks("guide-wrong-result.md", "text")[0])
    np.savez("inputs.npz", **INPUTS)


@_before("generation.md")
def _():
    _language_model("hub")
    _decoder("model.onnx")
    return {"prompt_ids": [1, 5], "first_turn": [1, 5], "second_turn": [9]}


@_before("inspection.md")
def _():
    _decoder("decoder.onnx")
    _compile("model.onnx")
    _compile("decoder.onnx --batch 1 --state")


@_before("command-line.md")
def _():
    _compile("model.onnx --batch 1 --dim sequence_length=128 -o minilm.vmfb")
    np.savez("tokens.npz", **INPUTS)


@_before("migraphx.md")
def _():
    _classifier("resnet50.onnx")


@_before("native.md")
def _():
    _classifier("model.onnx")
    _compile("model.onnx --cpu --batch 1")
    np.save("images.npy", IMAGES)


@_before("open-dimensions.md")
def _():
    return {"module": df.Program().get_main_module()}


@_before("quantization.md")
def _():
    Path("samples").mkdir()
    np.savez("samples/first.npz", **INPUTS)
    return {"samples": [INPUTS]}


@_before("runtime.md")
def _():
    _classifier("model.onnx")
    _compile("model.onnx --batch 1")
    return {"images": IMAGES, "loader": [IMAGES, IMAGES]}


@_before("state.md")
def _():
    _decoder("decoder.onnx")
    text = "g (float[4] x, float[4] hidden) => (float[4] y, float[4] hidden_next)"
    _save("recurrent.onnx", text + "{ hidden_next = Add(x, hidden) y = Relu(hidden_next) }")
    return {"prompt": IDS}


@_before("torch.md")
def _():
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    pytest.importorskip("onnxscript")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 32}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    torch.manual_seed(0)
    return {
        "torch": torch,
        "model": transformers.LlamaForCausalLM(config),
        "ids": torch.tensor(IDS),
    }


@_before("verification.md")
def _():
    _decoder("decoder.onnx")
    _compile("model.onnx --fp16")
    _compile("decoder.onnx --batch 1 --state --fp16")
    return {"inputs": INPUTS}

"""Real models against onnxruntime: `pytest -m slow tests/onnx/test_real_models.py`."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import dotfuse
from tests.onnx.export import model_path
from tests.onnx.support import peer
from tests.support import relative_error

pytestmark = pytest.mark.slow

LIGHT = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))


def _normal(*lens):
    return np.random.default_rng(0).standard_normal(lens, np.float32)


def _sentence(tokens=128):
    return {
        "input_ids": np.random.default_rng(0).integers(0, 30000, (1, tokens)),
        "attention_mask": (np.arange(tokens)[None] < tokens - 9).astype(np.int64),
        "token_type_ids": np.zeros((1, tokens), np.int64),
    }


def _assert_matches_peer(model, feed, target):
    wanted = peer(model).run(None, feed)
    results = dotfuse.InferenceSession(model, target=target).run(None, feed)
    for got, want in zip(results, wanted, strict=True):
        assert got.shape == want.shape and want.std() > 0
        print(f"relative error {relative_error(got, want):.1e}")
        assert relative_error(got, want) < 1e-4


@pytest.mark.parametrize(
    ("name", "feed"),
    [
        ("minilm", _sentence()),
        ("resnet50", {"pixel_values": _normal(1, 3, 224, 224)}),
        ("vit", {"pixel_values": _normal(1, 3, 224, 224)}),
        ("whisper_encoder", {"input_features": _normal(1, 80, 3000)}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_with_real_weights(name, feed, any_target):
    _assert_matches_peer(model_path(name), feed, any_target)


def test_a_model_that_onnxruntime_has_fused(any_target, tmp_path):
    fused = tmp_path / "fused.onnx"
    peer(model_path("minilm"), save_optimized=fused)
    assert "com.microsoft" in {node.domain for node in onnx.load(fused).graph.node}
    _assert_matches_peer(fused, _sentence(32), any_target)


def _decode(session, prompt, count):
    tokens, cache = list(prompt), np.zeros(session.get_inputs()[2].shape, np.float32)
    for position in range(len(prompt) + count - 1):
        feed = {"token": np.array([tokens[position]]), "position": np.array([position])}
        logits, cache = session.run(None, {**feed, "cache": cache})
        if position + 1 == len(tokens):
            tokens.append(int(logits.argmax()))
    return tokens[len(prompt) :]


def test_greedy_decoding_gives_the_same_tokens(any_target):
    path, prompt = model_path("distilgpt2"), [464, 3139, 286, 4881, 318]
    wanted = _decode(peer(path), prompt, 20)
    assert len(wanted) == 20 and len(set(wanted)) > 5
    assert _decode(dotfuse.InferenceSession(path, target=any_target), prompt, 20) == wanted


def _with_seeded_weights(path):
    """These files make their large weights with ConstantOfShape, so every output is the same."""
    model, random = onnx.load(path), np.random.default_rng(0)
    graph = model.graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    weights = {name: x.shape for name, x in stored.items() if x.dtype == np.float32}
    weights |= {
        n.output[0]: stored[n.input[0]] for n in graph.node if n.op_type == "ConstantOfShape"
    }
    del graph.initializer[:]
    graph.initializer.extend(
        numpy_helper.from_array(x, k) for k, x in stored.items() if k not in weights
    )
    kept = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    factors = {name for n in kept if n.op_type == "BatchNormalization" for name in n.input[1::3]}
    multiplied = {name for node in kept if node.op_type == "Mul" for name in node.input}
    factors |= {node.input[0] for node in kept if node.output[0] in multiplied}
    for name, lens in weights.items():
        values = random.random(lens, np.float32) - 0.5
        spread = (24 / np.prod(lens[1:])) ** 0.5 if len(lens) > 1 else 0.2
        graph.initializer.append(
            numpy_helper.from_array(values * np.float32(spread) + (name in factors), name)
        )
    last = max(i for i, node in enumerate(kept) if node.op_type in ("Softmax", "Conv", "Gemm"))
    if kept[last].op_type == "Softmax":
        del graph.output[:]
        graph.output.append(onnx.helper.make_empty_tensor_value_info(kept[last].input[0]))
        kept = kept[:last]
    del graph.node[:]
    graph.node.extend(kept)
    model.ir_version = max(model.ir_version, 4)  # From 4, an initializer need not be an input.
    return model


@pytest.mark.parametrize("path", LIGHT, ids=lambda path: path.stem)
def test_a_classic_network_before_its_softmax(path, any_target):
    model = _with_seeded_weights(path)
    session = peer(model)
    (image,) = session.get_inputs()
    x = _normal(*image.shape)
    (want,), (other,) = (session.run(None, {image.name: given}) for given in (x, x / 2))
    assert relative_error(other, want) > 1e-2, "the output hardly depends on the input"
    del session
    _assert_matches_peer(model, {image.name: x}, any_target)

"""The attention of transformers' decoders fuses and reads its cache in place, however exported."""

import numpy as np
import pytest

import dotfuse as df
from dotfuse.dialects.ir.interface import narrowing
from dotfuse.dialects.ops.networks import Attention
from dotfuse.lowering.kernels.heads import Heads
from dotfuse.lowering.kernels.views import Chain
from dotfuse.pipelines.state import functions_of
from tests.onnx.export import _export_open, _load
from tests.support import assert_close

pytestmark = pytest.mark.slow
LAYERS, HEADS, WIDTH = 2, 4, 8
HIDDEN = HEADS * WIDTH
CONFIGURATIONS = {
    "LlamaModel": {
        "hidden_size": HIDDEN,
        "intermediate_size": 16,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": 2,
    },
    "GPT2Model": {"n_embd": HIDDEN, "n_layer": LAYERS, "n_head": HEADS},
    "T5Model": {
        "d_model": HIDDEN,
        "d_kv": WIDTH,
        "d_ff": 16,
        "num_layers": LAYERS,
        "num_heads": HEADS,
    },
    "WhisperModel": {
        "d_model": HIDDEN,
        **{f"{side}_layers": LAYERS for side in ("encoder", "decoder")},
        **{f"{side}_attention_heads": HEADS for side in ("encoder", "decoder")},
        **{f"{side}_ffn_dim": 16 for side in ("encoder", "decoder")},
    },
}
CARRIED = [f"{layer}.{kind}" for layer in range(LAYERS) for kind in ("key", "value")]


def sample(kind, new, past):
    """Each input, with the names of its open axes. The first sequence is padded on the left."""
    random, shared = np.random.default_rng(0), 2 if kind == "LlamaModel" else HEADS
    mask = np.ones((2, past + new), np.int64)
    mask[0, :2] = 0
    inputs = {
        "input_ids": (random.integers(9, size=(2, new)), {0: "batch", 1: "new"}),
        "attention_mask": (mask, {0: "batch", 1: "past + new"}),
        "encoded": (random.normal(size=(2, 7, HIDDEN)).astype(np.float32), {0: "batch"}),
    }
    for name in CARRIED:
        cached = random.normal(size=(2, shared, past, WIDTH)).astype(np.float32)
        inputs[f"past_key_values.{name}"] = cached, {0: "batch", 2: "past"}
    return inputs


def exported(kind, path, dynamo):
    """Gives the function that the file computes."""
    from transformers import DynamicCache, EncoderDecoderCache

    model = _load(kind, "", True, **CONFIGURATIONS[kind])
    is_pair, model = hasattr(model, "encoder"), getattr(model, "decoder", model)

    def decode(ids, mask, encoded, *past):
        own = DynamicCache()
        for layer in range(LAYERS):
            own.update(past[2 * layer], past[2 * layer + 1], layer)
        extras = {"encoder_hidden_states": encoded} if is_pair else {}
        cache = EncoderDecoderCache(own, DynamicCache()) if is_pair else own
        states = model(ids, attention_mask=mask, past_key_values=cache, **extras)[0]
        return states, *(x for layer in own.layers for x in (layer.keys, layer.values))

    outputs = ["states", *(f"present.{name}" for name in CARRIED)]
    _export_open(path, model, decode, sample(kind, 3, 5), outputs, dynamo)
    return decode


def caches_read(fused):
    """Each attention whose keys and values both come straight from a state."""
    for op in (x for x in fused.get_main_module() if x.name == "mlir_op"):
        given = dict(zip(op.modules[0].bound_parameters, op.inputs, strict=True))
        for root in (x for x in op.modules[0] if isinstance(x.op, Attention)):
            if all(given[Chain.ending_at(x).parameter].name == "append" for x in root.inputs[1:3]):
                yield Heads(root)


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize("kind", CONFIGURATIONS)
def test_a_decoder_with_a_past(kind, dynamo, tmp_path):
    torch = pytest.importorskip("torch")
    decode = exported(kind, tmp_path / "model.onnx", dynamo)
    program, target = df.parse_onnx(tmp_path / "model.onnx"), df.get_target("cpu")
    inputs = {name: array for name, (array, _) in sample(kind, 150, 140).items()}
    with torch.no_grad():
        want = decode(*map(torch.from_numpy, inputs.values()))[0].numpy()
    taken = {name: inputs[name] for name in program.get_parameter_shapes()}
    assert_close(df.compile(program, target).run(taken)[0], want, 1e-4)

    df.keep_state(program)
    for function, is_step in zip(
        functions_of(program.get_main_module()), (False, True), strict=True
    ):
        fused = df.Program(function.main.copy(dims=narrowing(function.main)))
        fused.apply(target.graph_passes)
        layers = list(caches_read(fused))
        assert [x.group for x in layers] == [2 if kind == "LlamaModel" else 1] * LAYERS
        assert is_step or kind == "T5Model" or all(x.op.spans for x in layers)

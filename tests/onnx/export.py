"""Downloads or exports real models: `python tests/onnx/export.py NAME...`.

Files go to $DOTFUSE_MODELS, by default build/models. Exporting needs torch, transformers and
onnxscript, and nothing of dotfuse. Between them the models use both of torch's exporters.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

FOLDER = Path(os.environ.get("DOTFUSE_MODELS", Path(__file__).parents[2] / "build" / "models"))
CACHE_LENGTH = 32


def _export(path, model, forward, inputs, outputs, **options):
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *arguments):
            return forward(*arguments)

    with torch.no_grad():
        torch.onnx.export(
            Wrapper().eval(),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=outputs,
            external_data=False,
            **options,
        )


def _classifier(path, name, **options):
    import torch
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(name)
    inputs = {"pixel_values": torch.zeros(1, 3, 224, 224)}
    _export(path, model, lambda x: model(x).logits, inputs, ["logits"], **options)


def minilm(path):
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)


def resnet50(path):
    batched = {name: {0: "batch_size"} for name in ("pixel_values", "logits")}
    _classifier(path, "microsoft/resnet-50", dynamo=False, opset_version=17, dynamic_axes=batched)


def vit(path):
    _classifier(path, "google/vit-base-patch16-224", dynamo=True, opset_version=23)


def whisper_encoder(path):
    import torch
    from transformers import WhisperModel

    model = WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    inputs = {"input_features": torch.zeros(1, 80, 3000)}
    _export(path, model, lambda x: model(x)[0], inputs, ["states"], dynamo=False, opset_version=17)


def distilgpt2(path):
    """One step of decoding, with a cache of [layer, key or value, head, position, feature]."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    body, heads = model.transformer, model.config.n_head

    def step(token, position, cache):
        x, layers = body.wte(token) + body.wpe(position), []
        visible = torch.arange(CACHE_LENGTH) <= position[:, None]
        for block, past in zip(body.h, cache, strict=True):
            projected = block.attn.c_attn(block.ln_1(x)).reshape(3, heads, 1, -1)
            layers.append(past.index_copy(2, position, projected[1:]))
            keys, values = layers[-1][:, None]
            attended = torch.nn.functional.scaled_dot_product_attention(
                projected[:1], keys, values, visible
            )
            x = x + block.attn.c_proj(attended.reshape(1, -1))
            x = x + block.mlp(block.ln_2(x))
        return model.lm_head(body.ln_f(x)), torch.stack(layers)

    inputs = {
        "token": torch.tensor([1]),
        "position": torch.tensor([0]),
        "cache": torch.zeros(len(body.h), 2, heads, CACHE_LENGTH, model.config.n_embd // heads),
    }
    _export(path, model, step, inputs, ["logits", "next_cache"], dynamo=True)


MAKERS = {make.__name__: make for make in (minilm, resnet50, vit, whisper_encoder, distilgpt2)}


def model_path(name):
    """The model's file, which is made if it is not there yet."""
    path = FOLDER / f"{name}.onnx"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            MAKERS[name](Path(scratch, path.name))
            Path(scratch, path.name).replace(path)
    return path


if __name__ == "__main__":
    for wanted in sys.argv[1:] or MAKERS:
        print(model_path(wanted))

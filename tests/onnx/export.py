"""Downloads or exports real models: `python tests/onnx/export.py NAME...`.

Files go to $DOTFUSE_MODELS, by default build/models. Exporting needs torch, transformers and
onnxscript, and nothing of dotfuse. Between them the models use both of torch's exporters.
A name that starts with `small_` is a seeded miniature of a published model, exported by dynamo.
The detectors need torchvision too, and have seeded weights.
"""

import os
import shutil
import sys
import tempfile
from functools import partial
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


def _published(repository, file, path):
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repository, file), path)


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


def _load(kind, name, small, **miniature):
    import torch
    import transformers

    kind = getattr(transformers, kind)
    if not small:
        return kind.from_pretrained(name).eval()
    torch.manual_seed(0)
    return kind(kind.config_class(**miniature)).eval()


def _export_open(path, model, forward, inputs, outputs, dynamo):
    """Each input is an example, and the names of its open axes."""
    import torch

    axes = {name: named for name, (_, named) in inputs.items()}
    options = {"dynamic_axes": axes, "opset_version": 17}
    if dynamo:
        options = {"dynamic_shapes": (tuple(axes.values()),)}
    examples = {name: torch.as_tensor(x) for name, (x, _) in inputs.items()}
    _export(path, model, forward, examples, outputs, dynamo=dynamo, **options)


def _ones(*lens):
    import torch

    return torch.ones(lens, dtype=torch.int64)


_SMALL_RESNET = {"embedding_size": 8, "hidden_sizes": [16, 16, 32, 32], "depths": [1, 1, 1, 1]}
_SMALL_BERT = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}
_SMALL_T5 = {
    "vocab_size": 1000,
    "d_model": 32,
    "d_kv": 16,
    "d_ff": 64,
    "num_layers": 1,
    "num_heads": 2,
}
_SMALL_LAYERS = {
    f"{side}_{name}": n
    for side in ("encoder", "decoder")
    for name, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 64))
}
_TOKENS = {0: "batch", 1: "length"}


def small_bert(path):
    model = _load("BertModel", None, True, **_SMALL_BERT)
    inputs = {
        name: (_ones(2, 7), _TOKENS) for name in ("input_ids", "attention_mask", "token_type_ids")
    }
    _export_open(path, model, lambda *x: model(*x)[0], inputs, ["states"], True)


def small_resnet(path):
    model = _load("ResNetForImageClassification", None, True, num_labels=10, **_SMALL_RESNET)
    inputs = {"pixel_values": (_ones(2, 3, 64, 64).float(), {0: "batch"})}
    _export_open(path, model, lambda x: model(x).logits, inputs, ["logits"], True)


def _published_detr():
    """With transformers' own ResNet in place of timm's, which would need torchvision."""
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    names = {r"model\.conv1": "model.embedder.embedder.convolution"}
    names[r"model\.bn1"] = "model.embedder.embedder.normalization"
    for stage in range(4):
        old, new = rf"layer{stage + 1}\.(\d)\.", rf"encoder.stages.{stage}.layers.\1."
        for i, (short, long) in enumerate([("conv", "convolution"), ("bn", "normalization")]):
            names[rf"{old}downsample\.{i}"] = f"{new}shortcut.{long}"
            names |= {f"{old}{short}{k + 1}": f"{new}layer.{k}.{long}" for k in range(3)}
    config = DetrConfig(backbone_config=ResNetConfig(out_features=["stage4"]), num_labels=91)
    model, report = DetrForObjectDetection.from_pretrained(
        "facebook/detr-resnet-50", config=config, key_mapping=names, output_loading_info=True
    )
    assert not report["missing_keys"], report["missing_keys"]
    return model.eval()


def detr(path, small=False):
    from transformers import ResNetConfig

    backbone = ResNetConfig(out_features=["stage4"], **_SMALL_RESNET)
    miniature = {"backbone_config": backbone, "d_model": 32, "num_queries": 10, **_SMALL_LAYERS}
    model = _load("DetrForObjectDetection", None, True, **miniature) if small else _published_detr()
    axes = {0: "batch", 2: "height", 3: "width"}
    inputs = {
        "pixel_values": (_ones(2, 3, 96, 160).float(), axes),
        "pixel_mask": (_ones(2, 96, 160), dict(enumerate(axes.values()))),
    }
    _export_open(path, model, lambda *x: model(*x)[:2], inputs, ["logits", "boxes"], small)


def wav2vec2(path, small=False):
    miniature = {"conv_dim": [16] * 7, "num_conv_pos_embedding_groups": 2, **_SMALL_BERT}
    model = _load("Wav2Vec2ForCTC", "facebook/wav2vec2-base-960h", small, **miniature)
    inputs = {"audio": (_ones(2, 4000).float(), {0: "batch", 1: "samples"})}
    _export_open(path, model, lambda x: model(x).logits, inputs, ["logits"], small)


def t5_encoder(path, small=False):
    model = _load("T5Model", "google-t5/t5-small", small, **_SMALL_T5).encoder
    inputs = {name: (_ones(2, 7), _TOKENS) for name in ("input_ids", "attention_mask")}
    _export_open(path, model, lambda *x: model(*x)[0], inputs, ["states"], small)


def t5_decoder(path, small=False):
    model = _load("T5Model", "google-t5/t5-small", small, **_SMALL_T5).decoder
    source = {0: "batch", 1: "source"}
    inputs = {
        "input_ids": (_ones(2, 5), _TOKENS),
        "encoded": (_ones(2, 7, model.config.d_model).float(), source),
        "encoded_mask": (_ones(2, 7), source),
    }

    def decode(ids, encoded, mask):
        given = {"encoder_hidden_states": encoded, "encoder_attention_mask": mask}
        return model(ids, use_cache=False, **given)[0]

    _export_open(path, model, decode, inputs, ["states"], small)


def whisper_decoder(path, small=False):
    """Its past is [layer, key or value, batch, head, position, feature]."""
    import torch
    from transformers import DynamicCache, EncoderDecoderCache

    model = _load("WhisperModel", "openai/whisper-tiny", small, d_model=32, **_SMALL_LAYERS).decoder
    width, heads = model.config.d_model, model.config.decoder_attention_heads
    past = _ones(len(model.layers), 2, 2, heads, 5, width // heads).float()
    inputs = {
        "input_ids": (_ones(2, 3), _TOKENS),
        "encoded": (_ones(2, 7, width).float(), {0: "batch", 1: "source"}),
        "past": (past, {2: "batch", 4: "past"}),
    }

    def decode(ids, encoded, past):
        own = DynamicCache()
        for layer in range(len(model.layers)):
            own.update(past[layer, 0], past[layer, 1], layer)
        cache = EncoderDecoderCache(own, DynamicCache())
        states = model(ids, encoder_hidden_states=encoded, past_key_values=cache)[0]
        return states, torch.stack([torch.stack([x.keys, x.values]) for x in own.layers])

    _export_open(path, model, decode, inputs, ["states", "present"], small)


def _seeded_detector(name, spreads, image):
    """Each layer is scaled so that its results on the image have a spread of 1, or that in
    `spreads`. Scores then differ enough for some boxes, and not all, to pass each filter."""
    import torch
    from torchvision.models import detection

    model = getattr(detection, name)(weights=None, weights_backbone=None).eval()
    hooks = {}

    def rescale(path, layer, _, result):
        hooks[path].remove()
        wanted = next((spread for part, spread in spreads.items() if part in path), 1)
        if "cls_score" in path:  # Else one class would win everywhere.
            layer.bias -= result.mean(0)
            result = result - result.mean(0)
        factor = wanted / result.std()
        for parameter in layer.parameters():
            parameter *= factor
        return result * factor

    for path, layer in model.named_modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.ConvTranspose2d | torch.nn.Linear):
            hooks[path] = layer.register_forward_hook(partial(rescale, path))
    with torch.no_grad():
        model([image])
    return model


def _detector(name, spreads, outputs, path):
    """With torchvision's own resizing and post-processing, for an image of any size."""
    import torch

    torch.manual_seed(0)
    patches = torch.rand(3, 12, 16).repeat_interleave(20, 1).repeat_interleave(20, 2)
    image = 0.9 * patches + 0.1 * torch.rand(patches.shape)
    model, inputs = _seeded_detector(name, spreads, image), {"image": (image, _IMAGE)}

    def detect(x):
        (found,) = model([x])
        return tuple(found[output] for output in outputs)

    _export_open(path, model, detect, inputs, outputs, dynamo=False)


_IMAGE = {1: "height", 2: "width"}
_FOUND = ["boxes", "labels", "scores"]
_RCNN_SPREADS = {"rpn.head.bbox_pred": 0.3, "cls_score": 0.8, "predictor.bbox_pred": 0.5}
_DETECTORS = {
    "ssdlite": ("ssdlite320_mobilenet_v3_large", {}, _FOUND),
    "faster_rcnn": ("fasterrcnn_resnet50_fpn", _RCNN_SPREADS, _FOUND),
    "mask_rcnn": ("maskrcnn_resnet50_fpn", _RCNN_SPREADS, [*_FOUND, "masks"]),
}
_PUBLISHED = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm_int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
}
_IN_TWO_SIZES = (detr, wav2vec2, t5_encoder, t5_decoder, whisper_decoder)
_IN_ONE_SIZE = (resnet50, vit, whisper_encoder, distilgpt2, small_bert, small_resnet)
MAKERS = {
    **{name: partial(_published, *place) for name, place in _PUBLISHED.items()},
    **{name: partial(_detector, *recipe) for name, recipe in _DETECTORS.items()},
    **{make.__name__: make for make in (*_IN_ONE_SIZE, *_IN_TWO_SIZES)},
    **{f"small_{make.__name__}": partial(make, small=True) for make in _IN_TWO_SIZES},
}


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

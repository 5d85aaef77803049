"""The wide set: networks of many families, as their libraries define them. Needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dotfuse.dialects.ir.dtypes import Array


class Input(NamedTuple):
    lens: tuple[int, ...]
    """Without the batch."""
    below: int = 0
    """If it is not 0, the input holds integers below it."""

    def draw(self, batch: int, random: np.random.Generator) -> Array:
        """Each image has a colour of its own, since a global pooling would average noise away."""
        if self.below:
            return random.integers(0, self.below, (batch, *self.lens))
        noise = random.standard_normal((batch, *self.lens), np.float32)
        if len(self.lens) == 3:
            noise += random.uniform(-1, 1, (batch, self.lens[0], 1, 1))
        return noise


@dataclass(frozen=True)
class Published:
    library: str
    """`timm`, `transformers`, `diffusers` or `torch`."""
    name: str
    """Of the model in timm, and elsewhere of its class."""
    inputs: Mapping[str, Input] = field(compare=False)
    """By the name of the argument that takes each."""
    settings: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """Those that differ from the library's defaults."""
    method: str = "forward"

    def make_inputs(self, batch: int, seed: int) -> dict[str, Array]:
        random = np.random.default_rng(seed)
        return {name: x.draw(batch, random) for name, x in self.inputs.items()}


def _classifier(name: str, side: int = 224) -> Published:
    return Published("timm", name, {"x": Input((3, side, side))})


def _vision(name: str, side: int, **settings: Any) -> Published:
    return Published("transformers", name, {"pixel_values": Input((3, side, side))}, settings)


def _text(name: str, tokens: int, **settings: Any) -> Published:
    inputs = {"input_ids": Input((tokens,), below=30000)}
    return Published("transformers", name, inputs, {"use_cache": False, **settings})


_LATENTS = Input((4, 64, 64))
_WHISPER_BASE = {"d_model": 512, "encoder_layers": 6, "encoder_attention_heads": 8}
_SMALL_LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8}
_VAE = {
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 2,
}

WIDE: dict[str, Published] = {
    "convnext": _classifier("convnext_tiny"),
    "efficientnet": _classifier("efficientnet_b0"),
    "mobilenet-v3": _classifier("mobilenetv3_large_100"),
    "regnet": _classifier("regnety_016"),
    "densenet": _classifier("densenet121"),
    "inception": _classifier("inception_v3", 299),
    "swin": _classifier("swin_tiny_patch4_window7_224"),
    "mixer": _classifier("mixer_b16_224"),
    "yolos": _vision("YolosForObjectDetection", 512, image_size=(512, 512)),
    "detr": _vision("DetrForObjectDetection", 800),
    "segformer": _vision("SegformerForSemanticSegmentation", 512, num_labels=150),
    "deeplab": _vision("MobileNetV2ForSemanticSegmentation", 513, output_stride=8, num_labels=21),
    # With all of its 36 blocks, exporting takes over ten minutes.
    "swin2sr": _vision("Swin2SRForImageSuperResolution", 64, depths=(2, 2), num_heads=(6, 6)),
    "sd-vae": Published("diffusers", "AutoencoderKL", {"z": _LATENTS}, _VAE, method="decode"),
    "sd-unet": Published(
        "diffusers",
        "UNet2DConditionModel",
        {
            "sample": _LATENTS,
            "timestep": Input((), 1000),
            "encoder_hidden_states": Input((77, 768)),
        },
        {"cross_attention_dim": 768},
    ),
    "whisper": Published(
        "transformers",
        "models.whisper.modeling_whisper.WhisperEncoder",
        {"input_features": Input((80, 3000))},
        {**_WHISPER_BASE, "encoder_ffn_dim": 2048},
    ),
    "wav2vec2": Published("transformers", "Wav2Vec2Model", {"input_values": Input((160_000,))}),
    "hifigan": Published("transformers", "SpeechT5HifiGan", {"spectrogram": Input((300, 80))}),
    "gpt2": _text("GPT2Model", 1024),
    "t5": _text("T5EncoderModel", 512),
    "modernbert": _text("ModernBertModel", 4096),
    "llama": _text("LlamaModel", 2048, num_hidden_layers=4, **_SMALL_LLAMA),
    "lstm": Published(
        "torch",
        "LSTM",
        {"input": Input((128, 256))},
        {"input_size": 256, "hidden_size": 512, "num_layers": 2, "batch_first": True},
    ),
}

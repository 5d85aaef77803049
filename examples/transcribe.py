"""Transcribes speech with whisper-tiny, 30 seconds at a time.

python examples/transcribe.py SPEECH.wav [LANGUAGE]    such as en or de; by default it is detected
"""

import json
import sys
from pathlib import Path

import numpy as np
import soundfile
from hub import onnx_folder
from tokenizers import Tokenizer

import dotfuse as df

MODEL = "openai/whisper-tiny"
RATE, WINDOW, HOP, SECONDS = 16_000, 400, 160, 30
LONGEST_TEXT = 440


def read_sound(path: str) -> np.ndarray:
    """One channel at the model's rate."""
    try:
        with Path(path).open("rb") as file:
            channels, rate = soundfile.read(file, always_2d=True)
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    except soundfile.LibsndfileError as error:
        sys.exit(f"cannot read {path} as sound: {error.error_string}")
    samples = channels.mean(axis=1)
    if (count := len(samples) * RATE // rate) < WINDOW:
        sys.exit(f"{path} is too short to hold a word")
    return np.fft.irfft(np.fft.rfft(samples), count) * count / len(samples)


def log_mel(samples: np.ndarray, filters: np.ndarray) -> np.ndarray:
    """The encoder's input, for up to 30 seconds."""
    padded = np.pad(np.pad(samples, (0, SECONDS * RATE - len(samples))), WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[::HOP][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(filters @ power.T, 1e-10))
    return (np.maximum(levels, levels.max() - 8)[None].astype(np.float32) + 4) / 4


def main(path: str, language: str | None = None) -> None:
    samples, folder = read_sound(path), onnx_folder(MODEL)
    tokenizer = Tokenizer.from_file(folder / "tokenizer.json").compile()
    config, features = (
        json.loads((folder / f"{name}_config.json").read_text("utf-8"))
        for name in ("generation", "preprocessor")
    )
    languages = {name.strip("<|>"): token for name, token in config["lang_to_id"].items()}
    if language not in (None, *languages):
        sys.exit(f"the language must be one of {', '.join(languages)}")

    target = df.get_target()
    print(f"Compiling {MODEL} for {target}", file=sys.stderr)
    encoder, decoder = (
        df.parse_onnx(folder / "onnx" / name, dims={"batch_size": 1})
        for name in ("encoder_model.onnx", "decoder_model_merged.onnx")
    )
    df.keep_last_logits(decoder)
    df.keep_state(decoder)
    encoder, decoder = df.compile(encoder, target), df.compile(decoder, target)

    start, spoken = config["decoder_start_token_id"], languages.get(language)
    for first in range(0, len(samples), SECONDS * RATE):
        mel = log_mel(samples[first : first + SECONDS * RATE], np.array(features["mel_filters"]))
        (encoded,) = encoder.submit({"input_features": mel})  # It stays on the device.
        inputs = {"encoder_hidden_states": encoded}
        if spoken is None:  # It is the likeliest of the languages' tokens after the start.
            others = sorted({*range(tokenizer.get_vocab_size())} - {*languages.values()})
            (spoken,) = df.generate(decoder, [start], 1, suppress_tokens=others, inputs=inputs)
        task = config["task_to_id"]["transcribe"]
        tokens = df.generate(
            decoder,
            [start, spoken, task, config["no_timestamps_token_id"]],
            LONGEST_TEXT,
            eos_token_id=config["eos_token_id"],
            suppress_tokens=config["suppress_tokens"],
            begin_suppress_tokens=config["begin_suppress_tokens"],
            inputs=inputs,
        )
        text = tokenizer.decode_stream(skip_special_tokens=True)
        for token in tokens:
            print(text.step(token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (2, 3) else sys.exit(__doc__)

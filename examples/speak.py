"""Compiles the voice Piper once for sentences of any length, and speaks a text into a .wav.

pip install '.[speech]'
python examples/speak.py ["A TEXT"] [-o speech.wav]

The package piper-tts (GPL) turns the text into phonemes. dotfuse computes the sound.
"""

import argparse
import json
import sys
import time
import wave
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

import dotfuse as df

REPOSITORY = "rhasspy/piper-voices"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
TEXT = "The length of this sentence is decided by the model, in the middle of the call."


def sentences_of(text: str, config: dict[str, Any]) -> list[np.ndarray]:
    """The phonemes of each sentence, by number, as a batch of one."""
    try:
        from piper.phoneme_ids import phonemes_to_ids
        from piper.phonemize_espeak import EspeakPhonemizer
    except ImportError:
        sys.exit("This example needs piper-tts for its phonemes: pip install '.[speech]'")
    sentences = EspeakPhonemizer().phonemize(config["espeak"]["voice"], text)
    return [np.array([phonemes_to_ids(x, config["phoneme_id_map"])]) for x in sentences if x]


def speak(executable: df.Executable, phonemes: np.ndarray, config: dict[str, Any]) -> np.ndarray:
    scales = [config["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]
    inputs = {"input": phonemes, "input_lengths": [phonemes.size], "scales": np.float32(scales)}
    [sound] = executable.run(inputs)
    return sound.ravel()


def write_wave(path: Path, sound: np.ndarray, rate: int) -> None:
    with path.open("wb") as raw, wave.open(raw, "wb") as file:
        file.setparams((1, 2, rate, len(sound), "NONE", ""))
        file.writeframes((sound.clip(-1, 1) * 32767).astype(np.int16).tobytes())


def main(text: str, output: Path, target_name: str | None) -> None:
    if not output.absolute().parent.is_dir():
        sys.exit(f"There is no folder {output.parent} to write {output.name} in")
    config = json.loads(Path(hf_hub_download(REPOSITORY, f"{VOICE}.json")).read_bytes())
    if not (sentences := sentences_of(text, config)):
        sys.exit("The text has nothing to pronounce")
    program = df.parse_onnx(hf_hub_download(REPOSITORY, VOICE), dims={"batch_size": 1})

    target = df.get_target(target_name)
    print(f"Compiling Piper for {target}; a later run finds it in the cache")
    executable = df.compile(program, target)

    started, rate = time.perf_counter(), config["audio"]["sample_rate"]
    sound = np.concatenate([speak(executable, phonemes, config) for phonemes in sentences])
    seconds = time.perf_counter() - started
    write_wave(output, sound, rate)
    print(f"Wrote {len(sound) / rate:.1f} s of speech to {output}, computed in {seconds:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", default=TEXT)
    parser.add_argument("-o", "--output", type=Path, default=Path("speech.wav"))
    parser.add_argument("--target", help="by default, the best device present")
    arguments = parser.parse_args()
    main(arguments.text, arguments.output, arguments.target)

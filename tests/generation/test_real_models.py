"""Published models give PyTorch's tokens: `pytest -m slow tests/generation/test_real_models.py`.

They need the extra `examples`, torch and transformers. Each model is exported once, with Optimum.
"""

import functools
import json
import runpy
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest

import dotfuse as df
from dotfuse.tools.generation.exports import import_decoder, import_encoder
from dotfuse.tools.generation.folder import Folder
from tests.support import require
from tests.tools.conftest import dotfuse as dotfuse

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
SMOLLM2, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
T5, WHISPER = "google-t5/t5-small", "openai/whisper-tiny"
STEPS = 50
GPT2_LINE_BREAKS = (198, 628)
"""It would give nothing else, which tests little."""
STORY = (
    "The old lighthouse keeper climbed the stairs every evening, lit the great lamp, and watched "
    "the fishing boats come home. His daughter brought him bread and tea, and they talked about "
    "the storms of the last winter, the price of oil, and the letters that never came."
)
PHONEMES = "ðə wˈɛðɚɹ ɪz vˈɛɹi nˈaɪs tədˈeɪ."  # noqa: RUF001


@functools.cache
def exported(repository):
    pytest.importorskip("huggingface_hub")
    return runpy.run_path(str(EXAMPLES / "hub.py"))["onnx_folder"](repository)


@functools.cache
def speech():
    """22,050 samples a second, from a voice that onnxruntime runs."""
    from huggingface_hub import hf_hub_download

    from tests.onnx.support import peer

    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    model, config = (hf_hub_download("rhasspy/piper-voices", voice + x) for x in ("", ".json"))
    numbers = json.loads(Path(config).read_text("utf-8"))["phoneme_id_map"]
    ids = [number for x in f"^{PHONEMES}$" for number in numbers[x] + numbers["_"]]
    feed = {"input": [ids], "input_lengths": [len(ids)], "scales": np.float32([0, 1, 0])}
    return peer(model).run(None, {name: np.array(x) for name, x in feed.items()})[0].ravel()


@functools.cache
def case(repository):
    """The prompt, the encoder's inputs, the tokens not allowed, and PyTorch's greedy tokens."""
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    kind = {T5: "Seq2SeqLM", WHISPER: "SpeechSeq2Seq"}.get(repository, "CausalLM")
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(repository).float()
    if repository == WHISPER:
        sound = np.interp(
            np.arange(0, len(speech()), 22050 / 16000), range(len(speech())), speech()
        )
        extract = transformers.AutoFeatureExtractor.from_pretrained(repository)
        prompt, encoded = [50258, 50259, 50359, 50363], extract(sound, sampling_rate=16000)
    else:
        tokenize = transformers.AutoTokenizer.from_pretrained(repository)
        prompt, encoded = tokenize(STORY).input_ids, {}
        if repository == T5:
            prompt, encoded = [0], tokenize([f"translate English to German: {STORY}"])
    encoded = {name: np.array(x) for name, x in encoded.items()}
    given, tokens = {name: torch.tensor(x) for name, x in encoded.items()}, []
    suppressed = [model.config.eos_token_id, *(GPT2_LINE_BREAKS if repository == GPT2 else ())]
    with torch.no_grad():
        if given:
            given["encoder_outputs"] = model.get_encoder()(**given)
        for _ in range(STEPS):
            ids = {"decoder_input_ids" if given else "input_ids": torch.tensor([prompt + tokens])}
            logits = model(**given, **ids, use_cache=False).logits[0, -1]
            logits[suppressed] = -np.inf
            tokens.append(int(logits.argmax()))
    return prompt, encoded, suppressed, tokens


@pytest.mark.parametrize("repository", [SMOLLM2, GPT2, T5, WHISPER])
@pytest.mark.parametrize("target", ["cpu", "vulkan", "cuda"])
def test_greedy_tokens_are_those_of_pytorch(repository, target, monkeypatch):
    require(target)
    prompt, encoded, suppressed, expected = case(repository)
    export, inputs = Folder(exported(repository)).export(None), {}
    if export.encoder:
        (hidden,) = df.compile(import_encoder(export.encoder), target).submit(encoded)
        masks = {f"encoder_{name}": x for name, x in encoded.items() if name == "attention_mask"}
        inputs = {"encoder_hidden_states": hidden, **masks}
    model = df.compile(import_decoder(export.decoder), target)
    tokens = df.generate(model, prompt, STEPS, suppress_tokens=suppressed, inputs=inputs)
    first = next(tokens)
    monkeypatch.setattr("dotfuse.pipelines.targets.DeviceTarget.compile", None)
    assert [first, *tokens] == expected
    assert len(set(expected)) > 8


def test_a_batch_of_unequal_prompts():
    prompt, _, suppressed, expected = case(GPT2)
    program = df.parse_onnx(exported(GPT2) / "onnx" / "model.onnx")
    df.keep_last_logits(program)
    df.keep_state(program)
    model = df.compile(program, "cpu")
    rows = df.generate(model, [prompt + expected[:9], prompt], 20, suppress_tokens=suppressed)
    assert np.transpose(list(rows)).tolist() == [expected[9:29], expected[:20]]


def test_the_command_translates_with_a_pair_of_decoders(dotfuse, tmp_path):
    for file in (*exported(T5).glob("*.json"), *exported(T5).glob("onnx/*.onnx")):
        if "merged" not in file.name:
            (tmp_path / file.name).symlink_to(file)
    (tmp_path / "model.onnx").unlink()  # The fixture's.
    prompt = "translate English to German: The house is beautiful."
    assert dotfuse("generate . --cpu --prompt", prompt).out == "Das Haus ist schön.\n"


def example(name, *arguments):
    pytest.importorskip("tokenizers", "1")
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_the_chat_goes_on_from_its_first_turn():
    """The answers are those of transformers, which reads the whole chat for each."""
    out = example("chat.py", "My name is Ada. What is the capital of France?", "What is my name?")
    first, second = out.splitlines()
    assert first.startswith("Bien sûr, the capital of France is Paris.")
    assert second.startswith("Bien sûr, my name is Sophie. I'm a French language learner")


def test_speech_is_transcribed(tmp_path):
    """As by transformers, which misses the first word too."""
    pytest.importorskip("soundfile")
    with wave.open(str(tmp_path / "speech.wav"), "wb") as file:
        file.setparams((2, 2, 22050, 0, "NONE", ""))
        file.writeframes((speech().repeat(2) * 30000).astype("<i2").tobytes())
    assert example("transcribe.py", tmp_path / "speech.wav") == " weather is very nice today.\n"

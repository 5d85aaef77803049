"""`dotfuse generate`, on small folders."""

import json
import shutil
from pathlib import Path

import pytest

from dotfuse.tools.generation.folder import Folder
from dotfuse.tools.generation.text import Tokenizer
from tests.generation.folders import ANSWER, END, START, echo, speller
from tests.support import slow
from tests.tools.conftest import dotfuse as dotfuse

pytest.importorskip("tokenizers")
pytest.importorskip("jinja2")


@pytest.fixture
def folder(dotfuse):
    return speller(Path("hub"))


def change(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def test_it_streams_the_answer_and_reports_its_speed(dotfuse, folder):
    assert "quantizing" in dotfuse("generate hub --prompt Hi --cpu --fp16").err
    outcome = dotfuse("generate hub --prompt Hi --cpu --fp16")
    assert "quantizing" not in outcome.err
    assert outcome.out == f"{ANSWER}\n"
    assert "10 tokens of prompt" in outcome.err
    assert "9 new, at" in outcome.err
    assert outcome.err.endswith("tokens a second\n")


def test_pieces_are_whole_characters(folder):
    tokenizer = Tokenizer(Folder(folder))
    assert list(tokenizer.stream([*ANSWER.encode(), END], [START, 65])) == list(ANSWER)
    assert list(tokenizer.stream("a☃".encode()[:-1])) == ["a", "\N{REPLACEMENT CHARACTER}"]


def test_each_place_of_a_chat_template(folder):
    def rendered():
        return Tokenizer(Folder(folder)).encode_chat([{"role": "u", "content": "<é"}])

    assert rendered() == [START, *"u:<é".encode(), END, START]
    named = [{"name": "tool_use", "template": "T"}, {"name": "default", "template": "D"}]
    change(folder / "tokenizer_config.json", chat_template=named)
    assert rendered() == [*b"D"]
    template = "{% generation %}\n{{ messages[0].content | tojson }}{% endgeneration %}"
    (folder / "chat_template.jinja").write_text(template, "utf-8-sig")
    assert rendered() == [*'"<é"'.encode()]


def test_flags(dotfuse, folder):
    def result(flags):
        return dotfuse(f"generate hub --ref --json {flags}").json

    assert result("--prompt né --raw")["text"] == " ☃!"
    assert result("--prompt '' --raw")["tokens"] == [*ANSWER.encode(), END]
    assert result("--prompt Hi --system Be")["prompt_tokens"] == 21
    assert result("--prompt Hi --max-new-tokens 3")["text"] == "né"
    assert len(result(f"--prompt {'x' * 62} --raw")["tokens"]) == 3  # It has 64 positions.
    drawn = result("--prompt Hi --temperature 5 --top-k 50 --seed 1")["tokens"]
    assert drawn != result("--prompt Hi")["tokens"]
    change(folder / "generation_config.json", do_sample=True, temperature=5, num_beams=4)
    assert result("--prompt Hi --seed 1")["tokens"] == drawn
    assert result("--prompt Hi --temperature 0")["text"] == ANSWER
    assert "num_beams are not applied" in dotfuse("generate hub --ref --prompt Hi").err


def test_variants(dotfuse, folder):
    speller(folder, "model_q4.onnx", "four")
    speller(folder, "onnx/decoder_model_merged_fp16.onnx", "half")
    assert dotfuse("generate hub --ref --prompt Hi").out == f"{ANSWER}\n"
    assert dotfuse("generate hub --ref --prompt Hi --variant fp16").out == "half\n"
    (folder / "onnx/model.onnx").unlink()
    assert "--variant with one of q4, fp16" in dotfuse("generate hub --prompt Hi", code=2).err
    (folder / "onnx/decoder_model_merged_fp16.onnx").unlink()
    assert dotfuse("generate hub --ref --prompt Hi").out == "four\n"


@pytest.mark.parametrize("target", ["ref", slow("cpu")])
def test_an_encoder_with_a_pair_of_decoders(dotfuse, target):
    echo(Path("pair"))
    assert dotfuse(f"generate pair --{target} --prompt 'écho</s>..'").out == "écho\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("onnx/model.onnx", None, "optimum-cli export onnx --task text-generation-with-past"),
        ("onnx/model.onnx", "version https://git-lfs", "git lfs pull"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", "{}", "tokenizer.json is not a tokenizer"),
        ("config.json", '{"a": 1', "config.json is not JSON"),
        ("config.json", "[]", "does not hold a JSON object"),
        ("config.json", '{"is_encoder_decoder": true}', "no encoder_model.onnx"),
        ("config.json", '{"n_positions": 4}', "10 tokens, and the model takes up to 4"),
        ("generation_config.json", '{"eos_token_id": "2"}', 'has "2" for eos_token_id'),
        ("chat_template.jinja", "{{ raise_exception('no') }}", "chat_template.jinja fails: no"),
        ("chat_template.jinja", "{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_bad_folder_gets_one_message(dotfuse, folder, name, content, message):
    (folder / name).unlink() if content is None else (folder / name).write_text(content)
    assert message in dotfuse("generate hub --ref -q --prompt Hi", code=2).err


def test_bad_flags(dotfuse, folder):
    shutil.copy("model.onnx", speller(Path("other")) / "onnx")
    for line, message in (
        ("absent --prompt Hi", "absent does not exist"),
        ("model.onnx --prompt Hi", "is a file"),
        ("hub", "--prompt"),
        ("other --prompt Hi", "other/onnx/model.onnx is not a decoder"),
        ("hub --prompt Hi --top-p 2", "top_p is 2.0"),
        ("hub --prompt Hi --variant q4", "no variant 'q4'; leave out --variant"),
        ("hub --prompt Hi --max-new-tokens 0", "give 1 or more"),
    ):
        assert message in dotfuse(f"generate -q {line}", code=2).err

"""Published libraries that run onnxruntime inside, and Ray, each in a process of its own."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from tests.support import relative_error

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
MINILM = "Xenova/all-MiniLM-L6-v2"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTENCES = ["A cat sleeps on the sofa.", "Interest rates rose again in March, as feared.", "Hi"]

SUBSTITUTE = """
import sys, dotfuse.onnxruntime
sys.modules["onnxruntime"] = dotfuse.onnxruntime
"""
FASTEMBED = f"""
import sys, numpy as np
from fastembed import TextEmbedding
model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path=sys.argv[2])
np.save(sys.argv[1], list(model.embed({SENTENCES}, batch_size=2)))
print(type(model.model.model).__module__)
"""
PIPER = f"""
import sys, numpy as np
from piper import PiperVoice, SynthesisConfig
voice = PiperVoice.load(sys.argv[2])
steady = SynthesisConfig(noise_scale=0, noise_w_scale=0)
chunks = voice.synthesize({" ".join(SENTENCES)!r}, steady)
np.save(sys.argv[1], np.concatenate([chunk.audio_float_array for chunk in chunks]))
print(type(voice.session).__module__)
"""


def needs(*modules):
    return pytest.mark.skipif(not all(map(find_spec, modules)), reason=f"needs {modules[0]}")


def download(repository, name):
    return Path(pytest.importorskip("huggingface_hub").hf_hub_download(repository, name))


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done


def on_both(script, folder, argument):
    """What the script saves with dotfuse.onnxruntime in onnxruntime's place, and without."""
    ours = python("-c", SUBSTITUTE + script, folder / "ours.npy", argument)
    theirs = python("-c", script, folder / "theirs.npy", argument)
    assert [done.stdout.split(".")[0] for done in (ours, theirs)] == ["dotfuse", "onnxruntime"]
    assert "Warning" not in ours.stderr
    return np.load(folder / "ours.npy"), np.load(folder / "theirs.npy")


@needs("fastembed")
def test_fastembed(tmp_path):
    for name in ("onnx/model", "config", "tokenizer", "tokenizer_config", "special_tokens_map"):
        file = download(MINILM, name + (".onnx" if "/" in name else ".json"))
        (tmp_path / file.name).write_bytes(file.read_bytes())
    ours, theirs = on_both(FASTEMBED, tmp_path, tmp_path)
    assert ours.shape == (3, 384)
    assert relative_error(ours, theirs) < 1e-4


@needs("piper")
def test_piper(tmp_path):
    download("rhasspy/piper-voices", f"{VOICE}.json")
    ours, theirs = on_both(PIPER, tmp_path, download("rhasspy/piper-voices", VOICE))
    assert ours.shape == theirs.shape
    assert relative_error(ours, theirs) < 1e-3


RAY = """
import runpy, sys
runpy.run_path(sys.argv.pop(1), run_name="__main__")
import ray
actors = ray._private.state.actors().values()
workers = {x["Pid"] for x in actors if "Embedder" in x["ActorClassName"]}
print(len(workers), "workers at", *(node["NodeManagerAddress"] for node in ray.nodes()))
"""


@needs("ray", "pyarrow", "tokenizers")
def test_ray_data_embeds_a_corpus_on_two_workers_from_one_compile(tmp_path):
    import onnxruntime
    from pyarrow.parquet import read_table
    from tokenizers import Tokenizer

    texts = [f"{SENTENCES[i % 3]} Number {i}." for i in range(40)]
    (corpus := tmp_path / "corpus.txt").write_text("\n".join(texts))
    script, cache = ROOT / "examples" / "embed_corpus.py", tmp_path / "cache"
    environment = {"DOTFUSE_CACHE_DIR": str(cache), "RAY_ADDRESS": "local"}
    done = python("-c", RAY, script, corpus, tmp_path / "out", **environment)
    assert done.stdout.splitlines()[-1] == "2 workers at 127.0.0.1"
    assert len(list(cache.rglob("*.vmfb"))) == 1

    rows = read_table(tmp_path / "out").to_pylist()
    assert sorted(row["text"] for row in rows) == sorted(texts)
    tokenizer = Tokenizer.from_file(str(download(MINILM, "tokenizer.json")))
    tokenizer.no_padding()
    peer = onnxruntime.InferenceSession(download(MINILM, "onnx/model.onnx"))
    for row in rows:
        ids = np.array([tokenizer.encode(row["text"]).ids])
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        want = peer.run(None, feed)[0][0].sum(axis=0)
        assert relative_error(row["embedding"], want / np.linalg.norm(want)) < 1e-4

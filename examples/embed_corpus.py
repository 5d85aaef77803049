"""Compiles a sentence encoder once, and embeds a corpus with it on the workers of Ray Data.

python examples/embed_corpus.py CORPUS.txt OUTPUT_FOLDER [--workers N] [--target NAME] [--arch NAME]

Each line of the corpus is a text, and the output is Parquet. It needs `pip install "ray[data]"`.
With RAY_ADDRESS set it joins that cluster, whose machines must all see both paths. Otherwise it
starts one on this machine, which contacts no other and sends no usage statistics.
"""

import argparse
import importlib
import os
import tempfile
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import dotfuse as df

MODEL = "Xenova/all-MiniLM-L6-v2"
BATCH = 32


class Embedder:
    """Each worker makes one. The executable arrives pickled, and opens the worker's own device."""

    def __init__(self, executable: df.Executable, tokenizer: str) -> None:
        self.executable, self.tokenizer = executable, Tokenizer.from_str(tokenizer)

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        encoded = self.tokenizer.encode_batch(list(batch["text"]))  # Padded and cut to 128 tokens.
        length = max(sum(each.attention_mask) for each in encoded)
        ids = np.array([each.ids[:length] for each in encoded])
        mask = np.array([each.attention_mask[:length] for each in encoded])
        [tokens] = self.executable.run(
            {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        )
        sums = (tokens * mask[..., None].astype(np.float32)).sum(axis=1)
        return {**batch, "embedding": sums / np.linalg.norm(sums, axis=1, keepdims=True)}


def start_ray(home: Path) -> ModuleType:
    """Joins the cluster at RAY_ADDRESS, or starts one that keeps to the loopback address."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if os.environ.get("RAY_ADDRESS", "local") != "local":
        return importlib.import_module("ray")
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Ray reads it on import, on Linux too.
    ray = importlib.import_module("ray")
    # Without this file in its home, Ray asks cloud metadata services where it is running.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    with patch.dict(os.environ, HOME=str(home)):
        ray.init("local", include_dashboard=False)
    return ray


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--arch", help="the workers' architecture, if it is not this machine's")
    options = parser.parse_args()

    program = df.parse_onnx(hf_hub_download(MODEL, "onnx/model.onnx"))
    tokenizer = Path(hf_hub_download(MODEL, "tokenizer.json")).read_text("utf-8")
    with tempfile.TemporaryDirectory() as folder:
        df.compile(program, options.target, arch=options.arch).save(path := f"{folder}/model.vmfb")
        executable = df.Executable(path, threads=1)  # The workers run side by side.

        ray = start_ray(Path(folder))
        texts = ray.data.read_text(str(options.corpus.absolute()))
        embedded = texts.repartition(4 * options.workers).map_batches(
            Embedder,
            fn_constructor_args=(executable, tokenizer),
            compute=ray.data.ActorPoolStrategy(size=options.workers),
            batch_size=BATCH,
            num_cpus=0.5,  # On a small machine, that leaves a core to read and write.
            num_gpus=int(options.target != "cpu"),
        )
        embedded.write_parquet(str(options.output.absolute()))


if __name__ == "__main__":
    main()

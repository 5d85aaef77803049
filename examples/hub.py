"""Gets a model from the Hugging Face Hub as ONNX, for the other examples.

python examples/hub.py REPOSITORY    prints a folder that `dotfuse generate` takes
"""

import json
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from huggingface_hub import snapshot_download
from platformdirs import user_cache_path

CACHE = user_cache_path("dotfuse") / "examples"
FILES = ["*.json", "*.jinja"]
GRAPHS = ("model", "encoder_model", "decoder_model_merged")
EXPORT = """
import sys
from optimum.exporters.onnx import main_export
main_export(*sys.argv[1:4], dtype="fp32", do_validation=False, library_name="transformers")
"""


def onnx_folder(repository: str) -> Path:
    """The repository's own ONNX files if it has any. Otherwise Optimum exports them, once."""
    graphs = [f"onnx/{name}.onnx*" for name in GRAPHS]
    folder = Path(snapshot_download(repository, allow_patterns=[*FILES, *graphs]))
    if any(folder.glob("onnx/*.onnx")):
        return folder
    exported = CACHE / repository.replace("/", "--")
    if not exported.exists():
        weights = [*FILES, "*.txt", "*.model", "model*.safetensors"]
        export(Path(snapshot_download(repository, allow_patterns=weights)), exported)
    return exported


def export(source: Path, destination: Path) -> None:
    config = json.loads((source / "config.json").read_text("utf-8"))
    task = "text2text-generation" if config.get("is_encoder_decoder") else "text-generation"
    task = "automatic-speech-recognition" if "num_mel_bins" in config else task
    python = exporter()
    print(f"Exporting {destination.name} to ONNX, once", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        draft = Path(scratch, "model")
        run(python, "-I", "-c", EXPORT, source, draft / "onnx", f"{task}-with-past")
        for file in (file for pattern in FILES for file in source.glob(pattern)):
            shutil.copyfile(file, draft / file.name)
        shutil.move(draft, destination)


def exporter() -> Path:
    """A Python that has Optimum, which needs older libraries than the examples do."""
    home = CACHE / "optimum"
    python = home / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    if not (home / "installed").exists():
        print(f"Installing Optimum and PyTorch in {home}, once", file=sys.stderr)
        venv.create(home, with_pip=True)
        run(python, "-Im", "pip", "install", "--no-compile", "optimum-onnx[onnxruntime]~=0.1.0")
        (home / "installed").touch()
    return python


def run(*command: str | Path) -> None:
    """Shows what it prints only if it fails."""
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        sys.exit(done.stdout)


if __name__ == "__main__":
    print(onnx_folder(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__))

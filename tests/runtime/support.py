"""Small `.vmfb` files from MLIR text, so that the runtime is tested apart from the compiler."""

import json
import subprocess
from pathlib import Path

from iree.compiler.tools.binaries import find_tool

from dotfuse.pipelines.replay import add_replays

FLAGS = {
    "cpu": [
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        "--iree-llvmcpu-target-cpu=generic",
    ],
    "vulkan": ["--iree-hal-target-device=vulkan"],
    "cuda": ["--iree-hal-target-device=cuda", "--iree-cuda-target=sm_80"],
}


def build(path: Path, mlir: str, signature, flags=None, replay=True) -> Path:
    """`REFLECTION` in the text stands for the attributes of `main`."""
    ((key, record),) = signature.reflection().items()
    attributes = f"attributes {{iree.reflection = {{{key} = {json.dumps(record)}}}}}"
    source, lowered, edited = (path.with_suffix(suffix) for suffix in (".mlir", ".hal", ".bc"))
    source.write_text(mlir.replace("REFLECTION", attributes))
    flags = FLAGS[signature.target] if flags is None else flags
    if replay:
        _compile(source, lowered, *flags, "--compile-to=hal", "--emit-mlir-bytecode")
        add_replays(lowered, edited)
        _compile(edited, path, "--compile-from=hal")
    else:
        _compile(source, path, *flags)
    return path


def _compile(source, target, *flags):
    subprocess.run([find_tool("iree-compile"), source, "-o", target, *flags], check=True)

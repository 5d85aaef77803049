"""Writes what the compiler emits for a fixed corpus: `python -m tests.corpus FOLDER [STAGE]`.

A refactor shows that it changed no kernel by `diff -r` of the folders from before and after it.
STAGE is `mlir` unless it is given; `asm` also covers IREE's part, and takes some minutes.
"""

import sys
from pathlib import Path

import dotfuse as df
from tests.fuzz.merging import merge
from tests.fuzz.rules import case_of
from tests.passes.networks import residual_network, transformer

ARCHITECTURES = ("x86-64-v3", "arm64", "sm_80", "sm_90", "ampere", "rdna3", "gfx942", "gfx1100")
ALSO_PORTABLE = ("x86-64-v3", "sm_80", "rdna3")


def programs():
    precisions = {
        "f32": df.Precision(),
        "f16": df.Precision(fp16=True),
        "int8": df.Precision(int8=True),
        "int4": df.Precision(int4_weights=True),
    }
    for label, precision in precisions.items():
        for name, program in (("encoder", transformer(width=64)), ("resnet", residual_network())):
            df.quantize(program, precision)
            yield f"{name}-{label}", program
    yield "random", merge([case_of(seed) for seed in range(12)])[0]


def write_corpus(folder, stage="mlir"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    routes = [(arch, False) for arch in ARCHITECTURES] + [(arch, True) for arch in ALSO_PORTABLE]
    for name, program in programs():
        for arch, portable in routes:
            text = df.read_stage(program, stage, arch=arch, portable=portable)
            Path(folder, f"{name}-{arch}{'-portable' * portable}.{stage}").write_text(text)


if __name__ == "__main__":
    write_corpus(*sys.argv[1:])

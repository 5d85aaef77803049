"""Every stage and the dump of a program with open dimensions, by both routes."""

import os
import subprocess
import sys

import numpy as np
import pytest
from iree.compiler.tools.binaries import find_tool

import dotfuse as df
from dotfuse.pipelines.iree.build import flags_for
from dotfuse.pipelines.lowered import mlir_ops
from tests.support import assert_close, slow

TEXT = """
    dim n[min=2,max=600,typical=8]
    x = @param:x -> f32[b,n,4]
    past = @param:past -> f32[2*m+1,4]
    w = @param:w -> f32[4,4]
    rows = reshape[dims={b*n,4},allow_zero=true](x)
    product = dot(rows, w)
    both = concat(product, past)
    weights = softmax[axis=1](both)
    best = topk[k=2,axis=1](x)
    steps = iota[length=b*n,start=m]() from "steps"
    places = get_tuple_elem[index=1](best)
    @return(weights, places, steps)"""


@pytest.mark.parametrize("portable", [False, True])
def test_the_whole_module_and_each_mlir_op_are_valid(portable):
    lowered = df.lower(df.parse_text(TEXT), arch="sm_90", portable=portable)
    assert "@main(%arg0: tensor<?x?x4xf32>" in lowered.mlir  # An invalid one prints otherwise.
    assert all("func.func @" in text for text in lowered.modules.values())
    for op in mlir_ops(lowered.program):
        alone = lowered.alone(op)
        assert len(alone.entries[0].binder().sources) == len(op.modules[0].dims)


@pytest.mark.slow
@pytest.mark.parametrize("portable", [False, True])
def test_stock_iree_compiles_and_runs_the_whole_module(portable, tmp_path):
    program = df.parse_text(TEXT)
    lowered = df.lower(program, "cpu", portable=portable)
    (tmp_path / "whole.mlir").write_text(lowered.mlir)
    command = [find_tool("iree-compile"), "whole.mlir", *flags_for(lowered.settings)]
    subprocess.run([*command, "-o", "whole.vmfb"], cwd=tmp_path, check=True)
    for sizes in ({"b": 3, "n": 5, "m": 2}, {"b": 0, "n": 2, "m": 0}, {"b": 1, "n": 600, "m": 1}):
        inputs = df.generate_inputs(pinned := program.with_dims(sizes))
        for name, array in inputs.items():
            np.save(tmp_path / name, array)
        command = [sys.executable, "-m", "iree._runtime.scripts.iree_run_module"]
        command += ["--module=whole.vmfb", "--function=main", "--device=local-sync"]
        command += [f"--input=@{name}.npy" for name in inputs]
        subprocess.run(
            [*command, "--output=@0.npy", "--output=@1.npy", "--output=@2.npy"],
            cwd=tmp_path,
            check=True,
        )
        for position, want in enumerate(pinned.eval(inputs)):
            assert_close(np.load(tmp_path / f"{position}.npy"), want)


@pytest.mark.parametrize("portable", [slow(False), slow(True)])
def test_the_dump_and_the_stages_of_one_op(portable, tmp_path):
    program = df.parse_text(TEXT)
    df.compile(program, arch="sm_90", portable=portable, dump=tmp_path)
    for module in [*tmp_path.glob("*-mlir_ops/*"), *tmp_path.glob("*-module.mlir")]:
        subprocess.run([find_tool("iree-opt"), module, "-o", os.devnull], check=True)
    assert "b*n" in next(tmp_path.glob("*-plan.txt")).read_text()
    for stage, expected in {"mlir": "index", "plan": "size_of_", "asm": ".entry"}.items():
        text = df.read_stage(program, stage, arch="sm_90", portable=portable, op="steps")
        assert expected in text

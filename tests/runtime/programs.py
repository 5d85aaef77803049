"""The programs that the runtime's tests call. Each is compiled once for a target."""

import subprocess
import sys
from functools import cache

import numpy as np
import pytest

import dotfuse as df
from dotfuse.dialects.program import parse_text

# Weights, a temporary, an index, and results that are computed, an input, and a constant.
LAYERS = """
    x = @param:x -> f32[ROWS,8]
    ids = @param:ids -> i32[3]
    w = @literal{seed=1} -> f32[8,8]
    v = @literal{seed=2} -> f32[8,8]
    table = @literal{seed=3} -> f32[5,2]
    k = @literal{1, 2, 3} -> f32[3]
    h = dot(x, w)
    y = dot(h, v)
    picked = gather[axis=0](table, ids)
    @return[names={y,picked,x,k}](y, picked, x, k)
"""

BRANCH = """
    flag = @param:flag -> bool[]
    x = @param:x -> f32[5]
    chosen = if(flag, x), [double, keep]
    y = get_tuple_elem[index=0](chosen)
    @return(y)

    module double
    x = @param:x -> f32[5]
    y = add(x, x)
    @return(y)

    module keep
    x = @param:x -> f32[5]
    @return(x)
"""


def layers(rows=4):
    return parse_text(LAYERS.replace("ROWS", str(rows)))


def layer_inputs(seed=0, rows=4):
    random = np.random.default_rng(seed)
    return {"x": random.random((rows, 8), np.float32), "ids": random.integers(-5, 5, 3, np.int32)}


@cache
def compiled_layers(target):
    return df.compile([layers(4), layers(2)], target)


def assert_layers_right(outputs, inputs):
    expected = layers(len(inputs["x"])).eval(inputs)
    for got, want in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(np.asarray(got), want, rtol=1e-5, atol=1e-6, strict=True)


def run_in_stock_iree(executable, inputs, folder):
    """The outputs of `main` under iree-run-module."""
    executable.save(folder / "model.vmfb")
    outputs = [
        folder / f"out{i}.npy" for i in range(len(executable.signature.specializations[0].results))
    ]
    for name, array in inputs.items():
        np.save(folder / name, array)
    target = executable.signature.target
    if target == "rocm" and not all(map(np.size, inputs.values())):
        pytest.skip("through HIP, iree-run-module cannot read an empty array")
    device = {"cpu": "local-sync", "rocm": "hip"}.get(target, target)
    tool = [sys.executable, "-m", "iree._runtime.scripts.iree_run_module"]
    flags = ["--module=model.vmfb", "--function=main", f"--device={device}"]
    flags += [f"--input=@{name}.npy" for name in inputs] + [f"--output=@{p}" for p in outputs]
    flags += ["--parameters=weights=model.irpa"] * executable.signature.external_weights
    done = subprocess.run([*tool, *flags], cwd=folder, capture_output=True, text=True, timeout=120)
    assert not done.returncode, done.stderr
    return [np.load(path) for path in outputs]

"""Plans that wait for a length, and go on with it."""

import numpy as np
import pytest

import dotfuse as df
from dotfuse.runtime import timing
from tests.dims.measured import BRANCH, LOOP, MEASURE, inputs_for
from tests.runtime.programs import run_in_stock_iree
from tests.support import assert_close

# 20,000 rows make the blocks grow in the middle of a call.
CALLS = [(3, True, 3), (0, True, 2), (8, False, 1), (7, True, 20_000), (1, True, 0), (2, True, 5)]

HUGE = """
dim n[min=0,typical=4]
k = @param:k -> i64[1]
x = @param:x -> f32[1,1]
m = measure[lengths={n}](k) from "Expand_3"
y = multibroadcast[out_lens={n,n}](x)
@return(y)
"""


@pytest.mark.parametrize("text", [MEASURE, BRANCH, LOOP], ids=["measure", "branch", "loop"])
def test_a_compiled_plan_agrees_with_the_reference(target, text, tmp_path):
    program = df.parse_text(text)
    executable = df.compile(program, target)
    for call in CALLS:
        inputs = inputs_for(program, *call)
        for got, want in zip(executable.run(inputs), program.eval(inputs), strict=True):
            assert_close(got, want, 1e-4)
    shapes = [x.shape.lens for x in executable.submit(inputs)]
    assert shapes == [x.shape for x in program.eval(inputs)]
    stock = run_in_stock_iree(executable, inputs, tmp_path)
    for got, want in zip(stock, program.eval(inputs), strict=True):
        assert_close(got, want, 1e-4)
    assert all(kernel.seconds > 0 for kernel in timing.kernel_times(executable, inputs, 0.01))
    assert df.lower(program, target).mlir.count("func.func @main") == 1


def test_a_length_that_is_negative_or_too_large_names_its_node(target):
    executable, x = df.compile(df.parse_text(HUGE), target), np.ones((1, 1), np.float32)
    with pytest.raises(df.InputError, match="'Expand_3' computes the length n as -1"):
        executable.run({"k": [-1], "x": x})
    with pytest.raises(df.DotfuseError, match="'Expand_3'"):
        executable.run({"k": [1 << 24], "x": x})
    assert executable.run({"k": [2], "x": x})[0].tolist() == [[1, 1], [1, 1]]

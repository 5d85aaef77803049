"""`--state`."""

from pathlib import Path

import pytest

import dotfuse as df
from dotfuse.pipelines.compiler import lower
from tests.passes.support import roots
from tests.state.support import decoder, stateful

COUNTER = """
x = @param:x -> f32[2]
total = @param:total -> f32[2]
sum = add(total, x)
y = neg(sum)
@return[names={y,total_out}](y, sum)
"""


@pytest.mark.parametrize("flag", ["--state", "--state total_out=total"])
def test_a_compiled_file_keeps_its_state(dotfuse, flag):
    Path("counter.dfir").write_text(COUNTER)
    assert "it keeps a state: total" in dotfuse(f"compile counter.dfir --cpu {flag}").out
    executable = df.load("counter.vmfb")
    state = executable.new_state()
    assert [executable.run({"x": [1, 2]}, state=state)[0][1] for _ in range(3)] == [-2, -4, -6]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--state total", "--state takes OUTPUT=INPUT or nothing, not 'total'"),
        ("--state total=total_out", "there is no output 'total'; the outputs are y, total_out"),
        ("--state y=x --state y=total", "--state names an output twice"),
    ],
)
def test_bad_pairs_are_named(dotfuse, flags, complaint):
    Path("counter.dfir").write_text(COUNTER)
    assert complaint in dotfuse(f"compile counter.dfir --cpu {flags}", code=2).err


@pytest.mark.parametrize("stage", ["optimized", "fused"])
def test_read_shows_the_graph_that_is_compiled(dotfuse, stage):
    program = stateful(decoder(layers=1))
    program.save("kept.dfp")
    shown = df.parse_text(dotfuse(f"read kept.dfp --cpu --full --stage {stage}").out)
    compiled = lower(program, "cpu").program
    assert shown.get_parameter_shapes() == compiled.get_parameter_shapes()
    assert stage != "fused" or roots(shown) == roots(compiled)

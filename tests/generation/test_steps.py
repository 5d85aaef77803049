"""`verify`, `run` and `perf` on a model that keeps a state."""

import numpy as np
import pytest

import dotfuse as df
from dotfuse.runtime.state import DeviceState
from tests.generation.support import compiled
from tests.state.support import decoder, stateful, step_inputs
from tests.tools.conftest import dotfuse as dotfuse
from tests.tools.support import Plant

RECURRENT = """
    x = @param:x -> f32[2,4]
    h = @param:h_in -> f32[2,4]
    mixed = add(x, h) from "mixed"
    next = tanh(mixed) from "squash"
    y = mul(next, x) from "gate"
    @return[names={y,h_out}](y, next)
"""


def test_a_prompt_single_steps_a_truncation_and_a_reset():
    result = df.verify(decoder(layers=1), compiled=compiled("cpu"))  # The file has the ties.
    assert result.passed, result
    assert [check.label.split("from ")[1] for check in result.calls] == [
        *("0 to 8", "8 to 9", "9 to 10", "10 to 11", "11 to 14", "7 to 8", "0 to 2")
    ]
    assert str(result).count("ok: call") == len(result.to_json()["calls"]) == 7


def test_a_given_prompt_is_the_first_call():
    result = df.verify(stateful(decoder()), "ref", {"input_ids": [[1, 2, 3], [4, 5, 6]]})
    assert result.passed
    assert [check.outputs[0].shape.lens[:2] for check in result.calls[:2]] == [(2, 3), (2, 1)]


def test_a_truncation_that_keeps_the_wrong_rows_fails(monkeypatch):
    cut = DeviceState._cut

    def spoil(state, length):
        cut(state, length)
        state._storage.regions[0].host_bytes()[:64] = 0

    monkeypatch.setattr(DeviceState, "_cut", spoil)
    result = df.verify(decoder(layers=1), compiled=compiled("cpu"))
    assert [check.passed for check in result.calls] == [True] * 5 + [False]
    assert "FAILED: call 6, after a truncation" in str(result)


def test_a_search_names_the_node_in_the_call_that_fails():
    result = df.verify(stateful(RECURRENT), "ref", mode="bisect", passes=[Plant("squash")])
    assert not result.passed
    assert result.fault.instruction.origin == ("squash",)


def test_commands(dotfuse):
    program, inputs = decoder(layers=1), step_inputs([[1, 2, 3]], 0)
    program.save("decoder.dfp")
    compiled("cpu").save("decoder.vmfb")
    np.save("ids.npy", inputs["input_ids"])
    (want,) = (model := compiled("ref")).run(inputs, state=model.new_state())
    for source in ("decoder.vmfb", "decoder.dfp --state --ref"):
        outputs = dotfuse(f"run {source} --input input_ids=ids.npy --json").json["outputs"]
        assert list(outputs) == ["logits"]
        np.testing.assert_allclose(outputs["logits"]["values"], want, atol=1e-4)
    assert len(dotfuse("verify decoder.dfp --state --ref --json").json["calls"]) == 7
    sweep = dotfuse("perf decoder.vmfb --dim past=5,40 --seconds 0.03 --json").json["sweep"]
    assert [(x["sizes"]["past"], x["inputs"]["input_ids"]) for x in sweep] == [
        *((0, "i64[1,8]"), (5, "i64[1,1]"), (40, "i64[1,1]"))
    ]
    assert "leave out --state" in dotfuse("report decoder.dfp --state --cpu", code=2).err


def test_saved_outputs_cannot_judge_a_run():
    with pytest.raises(df.InputError, match="saved outputs are of one call"):
        df.verify(stateful(RECURRENT), "ref", against={"y": np.zeros((2, 4))})

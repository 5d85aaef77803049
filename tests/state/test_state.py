"""A state that stays on the device gives what feeding the results back by hand gives."""

import gc
import weakref
from functools import cache

import numpy as np
import pytest

import dotfuse as df
from dotfuse.runtime.plan import Copy
from tests.runtime.programs import run_in_stock_iree
from tests.state.support import HEADS, WIDTH, decoder, stateful, step_inputs
from tests.support import TARGETS, assert_close, require, slow_on

TOKENS = np.random.default_rng(1).integers(0, 32, (2, 300))

RECURRENT = """
x = @param:x -> f32[batch,4]
h0 = @param:h0 -> f32[batch,4]
a = @param:a -> f32[4]
b = @param:b -> f32[4]
w = @literal{seed=1} -> f32[4,4]
mixed = dot(h0, w)
sum = add(mixed, x)
hn = tanh(sum)
one = @literal{1,1,1,1} -> f32[4]
next = add(a, one)
@return[names={"y","hn","old_a","new_a","new_b"}](sum, hn, a, b, next)
"""

WINDOW = """
dim held[min=0,max=3]
x = @param:x -> f32[2,1]
window = @param:window -> f32[2,held]
both = concat[axis=1](window, x)
kept = slice[axes={1},starts={-3},ends={4}](both)
total = reduce_sum[axes={1}](both)
@return[names={"total","window_out"}](total, kept)
"""

MERGED = """
dim length[min=0,max=100]
dim rows[min=0,max=100]
module main
x = @param:x -> f32[new,4]
source = @param:source -> f32[sources,4]
past = @param:past -> f32[held,4]
past_cross = @param:past_cross -> f32[sources,4]
use_cache_branch = @param:use_cache_branch -> bool[1]
flag = reshape[dims={}](use_cache_branch)
r = if[lengths={length,rows}](flag, x, source, past, past_cross), [later, first]
y = get_tuple_elem[index=0](r)
present = get_tuple_elem[index=1](r)
cross = get_tuple_elem[index=2](r)
@return[names={"y","present","present_cross"}](y, present, cross)

module later
x0 = @param:x0 -> f32[new,4]
x1 = @param:x1 -> f32[sources,4]
x2 = @param:x2 -> f32[held,4]
x3 = @param:x3 -> f32[sources,4]
present = concat[axis=0](x2, x0)
all = concat[axis=0](present, x3)
y = reduce_sum[axes={0}](all)
nothing = slice[axes={0},starts={0},ends={0}](x3)
@return(y, present, nothing)

module first
x0 = @param:x0 -> f32[new,4]
x1 = @param:x1 -> f32[sources,4]
x2 = @param:x2 -> f32[held,4]
x3 = @param:x3 -> f32[sources,4]
cross = mul(x1, x1)
all = concat[axis=0](x0, cross)
y = reduce_sum[axes={0}](all)
@return(y, x0, cross)
"""


@cache
def compiled(target):
    return df.compile(stateful(decoder()), target)


@cache
def expected():
    """The logits of every position, from one call with no past."""
    program = decoder()
    empty = np.zeros((2, HEADS, 0, WIDTH), np.float32)
    inputs = dict.fromkeys(program.get_parameter_shapes(), empty) | step_inputs(TOKENS, 0)
    return program.eval(inputs)[0]


def assert_continues(executable, state, count, rows=slice(None)):
    span = slice(state.length, state.length + count)
    (logits,) = executable.run(step_inputs(TOKENS[rows, span], state.length), state=state)
    assert_close(logits, expected()[rows, span], 1e-4)
    assert state.length == span.stop


@pytest.fixture(params=["ref", *TARGETS])
def anywhere(request):
    if request.param != "ref":
        require(request.param)
    return request.param


@pytest.fixture
def executable(anywhere):
    return compiled(anywhere)


def test_steps_give_what_one_call_on_all_tokens_gives(executable):
    state = executable.new_state(capacity=64)
    for count in (5, 1, 1, 3, 1, 17, 1):
        assert_continues(executable, state, count)
    assert list(executable.get_parameter_shapes()) == ["input_ids", "attention_mask"]
    assert executable.get_output_names() == ["logits"]


def test_states_are_apart_and_can_be_cut_back_or_reset(executable):
    wide, narrow = executable.new_state(40), executable.new_state(9)
    for count in (30, 1, 1):
        assert_continues(executable, wide, count)
        assert_continues(executable, narrow, min(count, 3), slice(1, 2))
    executable.run(step_inputs([[9], [9]], wide.length), state=wide)
    wide.truncate(4)
    assert_continues(executable, wide, 1)
    narrow.reset()
    assert_continues(executable, narrow, 1)  # With another batch size.
    assert_continues(executable, narrow, 1)


def test_a_full_state_refuses_the_call_and_stays_usable(executable):
    state = executable.new_state(capacity=6)
    assert_continues(executable, state, 5)
    with pytest.raises(
        df.InputError, match="full: it holds 5 of 6 positions, and this call adds 2"
    ):
        assert_continues(executable, state, 2)
    assert_continues(executable, state, 1)


def test_a_state_with_no_capacity_keeps_its_content_as_it_grows(executable):
    state = executable.new_state()
    for count in (3, 1, 251, 1, 1, 1, 40):
        assert_continues(executable, state, count)


def test_misuse_is_named(executable):
    state, inputs = executable.new_state(), step_inputs(TOKENS[:, :3], 0)
    with pytest.raises(df.InputError, match="keeps a state; make one"):
        executable.run(inputs)
    executable.run(inputs, state=state)
    with pytest.raises(df.InputError, match=r"attention_mask has shape \[2, 3\], but must"):
        executable.run(inputs, state=state)
    with pytest.raises(df.InputError, match="batch"):
        executable.run(step_inputs(TOKENS[:1, :1], 3), state=state)
    with pytest.raises(df.InputError, match="holds 3 positions, and cannot keep 4"):
        state.truncate(4)
    with pytest.raises(df.InputError, match="whole number above 0"):
        executable.new_state(0)
    assert_continues(executable, state, 1)


def test_a_step_copies_no_state_and_replays_its_recording(target, monkeypatch):
    executable = compiled(target)
    for function in executable.signature.specializations:
        commands = executable._archive.plan(function.function).commands
        assert not any(isinstance(command, Copy) for command in commands)
    state, runner, recorded = executable.new_state(64), executable._open()._runner, []
    assert_continues(executable, state, 17)
    record = runner.record
    monkeypatch.setattr(runner, "record", lambda *x: recorded.append(x) or record(*x))
    for _ in range(14):
        assert_continues(executable, state, 1)
    assert len(recorded) <= 2


def test_recordings_do_not_keep_a_state_alive(target):
    state = compiled(target).new_state(8)
    assert_continues(compiled(target), state, 2)
    block = weakref.ref(state._storage.regions[0].lease.block)
    del state
    other = compiled(target).new_state(8)
    assert_continues(compiled(target), other, 2)
    gc.collect()
    assert block() is None


def test_a_fetch_gives_its_own_call_while_later_ones_are_queued(target):
    executable, fetches = compiled(target), []
    state = executable.new_state(8)
    for position in range(4):
        inputs = step_inputs(TOKENS[:, position : position + 1], position)
        fetches.append(executable.submit(inputs, state=state)[0]._fetch())
    assert_close(np.concatenate([fetch() for fetch in fetches], 1), expected()[:, :4], 1e-4)


def test_stock_iree_takes_and_gives_the_state_as_it_is_stored(target, tmp_path):
    executable, held = compiled(target), np.zeros((0, 2, HEADS, WIDTH), np.float32)
    state = {x.name: held for x in executable.signature.specializations[0].state}
    for span in (slice(0, 3), slice(3, 5)):
        inputs = step_inputs(TOKENS[:, span], span.start) | state
        logits, *after = run_in_stock_iree(executable, inputs, tmp_path)
        assert_close(logits, expected()[:, span], 1e-4)
        state = dict(zip(state, after, strict=True))


@slow_on("vulkan")
def test_a_state_is_stored_in_the_precision_that_reads_it(target):
    program = stateful(decoder(batch=2, layers=1))
    df.quantize_fp16(program)
    executable, reference = df.compile(program, target), df.compile(program, "ref")
    carried = executable.signature.specializations[0].state
    assert {(x.before.dtype, x.is_copied) for x in carried} == {(df.DType.F16, False)}
    states = executable.new_state(8), reference.new_state(8)
    for span in (slice(0, 3), slice(3, 4), slice(4, 5)):
        inputs = step_inputs(TOKENS[:, span], span.start)
        got, want = (
            x.run(inputs, state=s)[0] for x, s in zip((executable, reference), states, strict=True)
        )
        assert_close(got, want, 1e-2)


def test_a_recurrent_state_starts_as_zeros_and_its_parts_may_swap(target):
    program = df.parse_text(RECURRENT)
    executable = df.compile(stateful(program.copy()), target)
    state, x = executable.new_state(), df.generate_argument(df.Shape("f32", [3, 4]))
    for _ in range(2):
        held = {"h0": 0 * x, "a": 0 * x[0], "b": 0 * x[0]}
        for _ in range(4):
            y, held["h0"], old_a, held["a"], held["b"] = program.eval({"x": x, **held})
            for got, want in zip(executable.run({"x": x}, state=state), (y, old_a), strict=True):
                assert_close(got, want)
        state.reset()


def test_a_window_is_copied_with_a_warning_and_cannot_be_cut_back(target):
    with pytest.warns(UserWarning, match="the state window is written whole by each call"):
        executable = df.compile(stateful(WINDOW), target)
    state = executable.new_state()
    totals = [executable.run({"x": [[n], [-n]]}, state=state)[0][0, 0] for n in range(1, 7)]
    assert totals == [1, 3, 6, 10, 14, 18]
    with pytest.raises(df.InputError, match="cannot be cut back"):
        state.truncate(1)


def test_a_merged_model_takes_its_first_branch_once(anywhere):
    executable = df.compile(stateful(MERGED), anywhere)
    state, ones = executable.new_state(4), np.ones((9, 4), np.float32)

    def total(rows, source):
        return executable.run({"x": ones[:rows], "source": source * ones}, state=state)[0][0, 0]

    # Only the first call squares its source.
    assert [total(2, 2), total(1, 5), total(1, 5)] == [38, 39, 40]
    state.truncate(1)
    assert total(2, 5) == 39
    state.reset()
    assert total(1, 3) == 82


@pytest.mark.slow
def test_the_portable_route_gives_the_same_and_says_that_it_copies():
    with pytest.warns(UserWarning, match="written whole"):
        executable = df.compile(stateful(decoder(batch=2, layers=1)), "cpu", portable=True)
    reference = df.compile(stateful(decoder(batch=2, layers=1)), "ref")
    ours, theirs = executable.new_state(), reference.new_state()
    for span in (slice(0, 3), slice(3, 4), slice(4, 5)):
        inputs = step_inputs(TOKENS[:, span], span.start)
        assert_close(executable.run(inputs, state=ours)[0], reference.run(inputs, state=theirs)[0])


def test_ties_are_saved_with_the_program_and_shown_in_its_stages(tmp_path):
    program = stateful(decoder(batch=1, layers=1))
    program.save(tmp_path / "model.dfp")
    assert df.Program.load(tmp_path / "model.dfp") == program != decoder(batch=1, layers=1)
    assert "append(" in df.read_stage(program, "fused", "cpu")
    assert "tensor.insert_slice" in df.read_stage(program, "mlir", "cpu")


@pytest.mark.parametrize(
    ("ties", "complaint"),
    [
        ({"z": "h0"}, "there is no output 'z'; the outputs are y, hn"),
        ({"hn": "h"}, "there is no input 'h'"),
        ({"hn": "a"}, r"the output hn is f32\[batch,4\], so it cannot become the input a"),
        ({"hn": "h0", "y": "h0"}, "tie each input once"),
        ({}, "give the state as a dict"),
    ],
)
def test_bad_ties_are_named(ties, complaint):
    with pytest.raises(df.InputError, match=complaint):
        stateful(RECURRENT, ties)


def test_a_model_with_no_state_says_so():
    text = "x = @param:x -> f32[2]\ny = neg(x)"
    with pytest.raises(df.InputError, match="no output is named after an input"):
        stateful(text)
    with pytest.raises(df.InputError, match="has no state; call keep_state"):
        df.compile(df.parse_text(text), "ref").new_state()

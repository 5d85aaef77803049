"""`df.generate` gives the tokens that whole passes of the model, with no state, would."""

import itertools

import numpy as np
import pytest

import dotfuse as df
from dotfuse.tools.generation import steps
from tests.generation.support import compiled, counter, greedy, summing_static_cache
from tests.state.support import decoder, stateful
from tests.support import require, slow

PROMPT, OTHER = [3, 1, 4, 1, 5], [9, 2]


@pytest.fixture(params=["ref", "cpu", slow("vulkan"), "cuda", "rocm"])
def model(request):
    if request.param != "ref":
        require(request.param)
    return compiled(request.param)


def expected(prompt, count):
    return greedy(decoder(layers=1), prompt, count)


def test_greedy_tokens_with_no_compile_after_the_first(model, monkeypatch):
    tokens = df.generate(model, PROMPT, 12)
    first = next(tokens)
    monkeypatch.setattr("dotfuse.pipelines.targets.DeviceTarget.compile", None)
    assert [first, *tokens] == expected(PROMPT, 12)
    assert len(set(expected(PROMPT, 12))) > 2


def test_each_prompt_of_a_batch_goes_as_it_would_alone(model, monkeypatch):
    monkeypatch.setattr(steps, "_LEAST_MASK", 1)  # The mask's buffer is outgrown.
    monkeypatch.setattr(steps, "_CHUNK_TOKENS", 4)
    first, second = expected(PROMPT, 14), expected(OTHER, 14)
    end = next(token for token in second[2:] if token not in first[:12])
    rows = list(df.generate(model, [PROMPT, OTHER], 12, eos_token_id=end))
    ended = second[: second.index(end) + 1]
    assert rows == list(map(list, itertools.zip_longest(first[:12], ended)))


def test_a_state_holds_what_was_yielded_and_goes_on(model):
    state, answer = model.new_state(32), []
    for token in df.generate(model, PROMPT, 20, state=state):
        answer.append(token)
        assert state.length == len(PROMPT + answer)
        if len(answer) == 3:
            break
    after = expected(PROMPT + answer + OTHER, 4)
    assert list(df.generate(model, OTHER, 9, state=state, eos_token_id=[after[0]])) == after[:1]
    state.truncate(len(PROMPT + answer))
    assert list(df.generate(model, OTHER, 4, state=state)) == after
    with pytest.raises(df.InputError, match="the state is full"):
        list(df.generate(model, OTHER, 30, state=state))
    assert state.length == 32


def test_a_state_that_changes_between_tokens_is_an_error():
    state = compiled("ref").new_state()
    tokens = df.generate(compiled("ref"), PROMPT, state=state)
    next(tokens)
    state.truncate(2)
    with pytest.raises(df.InputError, match="the state was changed"):
        next(tokens)


@pytest.mark.parametrize("target", ["ref", slow("cpu"), slow("vulkan")])
def test_a_static_cache(target):
    model, tokens = df.compile(stateful(summing_static_cache()), target), [3, 1]
    for _ in range(7):
        tokens.append(sum(tokens) % 11)
    generated = df.generate(model, tokens[:2], 100)
    assert list(itertools.islice(generated, 7)) == tokens[2:]
    with pytest.raises(df.InputError, match="the model has 8 positions"):
        next(generated)
    with pytest.raises(df.InputError, match="a static cache does not tell"):
        df.generate(model, [1], state=model.new_state())
    assert df.verify(stateful(summing_static_cache()), target, {"input_ids": [[1, 2]]}).passed


def test_a_seed_repeats_its_draws():
    def draw(seed, **options):
        return list(df.generate(compiled("ref"), PROMPT, 10, seed=seed, **options))

    assert draw(1, temperature=3) == draw(1, temperature=3) != draw(2**40, temperature=3)
    assert draw(None, temperature=3) != draw(None, temperature=3)
    for options in ({"temperature": 0, "top_k": 5}, {"top_k": 1}, {"top_p": 1e-6}):
        assert draw(1, **options) == expected(PROMPT, 10)


@pytest.mark.parametrize("target", ["ref", "cpu"])
def test_positions_further_inputs_and_the_end_of_the_position_table(target):
    model = df.compile(stateful(counter()), target)
    tokens = df.generate(model, [7, 7], 100, inputs={"shift": [3]})
    assert list(itertools.islice(tokens, 7)) == [5, 7, 9, 11, 13, 15, 17]
    with pytest.raises(df.InputError, match=r"8 positions|out of"):
        next(tokens)


def test_suppressed_tokens():
    model, inputs = df.compile(stateful(counter()), "ref"), {"shift": [0]}
    options = {"begin_suppress_tokens": [0, 2], "suppress_tokens": [4], "inputs": inputs}
    assert list(df.generate(model, [7], 4, **options)) == [1, 2, 3, 6]


def test_a_model_that_would_see_its_padding_gets_none():
    program, prompts = decoder(layers=1), [PROMPT, OTHER, [8, 8, 7]]
    main = program.get_main_module()
    mask = main.get_parameter("attention_mask")
    main.replace_instruction(mask, df.Builder(main, main.after(mask)).splat(1, mask))
    model = df.compile(stateful(program), "ref")
    options = {"begin_suppress_tokens": [expected(prompt, 1)[0] for prompt in prompts]}
    with pytest.warns(UserWarning, match="padding before a prompt changes"):
        rows = list(df.generate(model, prompts, 6, **options))
    alone = [list(df.generate(model, prompt, 6, **options)) for prompt in prompts]
    assert np.transpose(rows).tolist() == alone


def test_logits_that_are_not_finite():
    model = df.compile(stateful(counter()), "ref")
    with pytest.raises(df.InputError, match="not finite"):
        next(df.generate(model, [7], inputs={"shift": [np.nan]}))


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("hello", {}, "list of token ids"),
        ([], {}, "a prompt is empty"),
        ([[1], []], {}, "a prompt is empty"),
        ([1.5], {}, "the prompt holds 1.5"),
        ([1, -1], {}, "the prompt holds -1"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens is -1"),
        ([1], {"temperature": -1}, "temperature is -1"),
        ([1], {"top_k": 0.5}, "top_k is 0.5"),
        ([1], {"top_p": 0}, "top_p is 0"),
        ([1], {"seed": -1}, "seed is -1"),
        ([1], {"eos_token_id": 32}, "eos_token_id holds 32, but a token is from 0 to 31"),
        ([1], {"inputs": {"x": [1]}}, "no parameter named x"),
        ([1], {"inputs": {"attention_mask": [[1]]}}, "makes attention_mask itself"),
        ([1], {"state": 3}, "new_state"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(prompt, options, message):
    with pytest.raises(df.InputError, match=message):
        df.generate(compiled("ref"), prompt, **options)


def test_models_that_cannot_generate():
    for model, message in (
        (decoder(), "takes a compiled model"),
        (df.compile(decoder(), "ref"), "call keep_state"),
        (df.compile(stateful(counter()), "ref"), "also takes shift"),
    ):
        with pytest.raises(df.InputError, match=message):
            df.generate(model, [1])


@pytest.mark.parametrize("batch", [None, 1, 2])
def test_keeping_the_last_logits(batch):
    whole, cut = decoder(batch), stateful(decoder(batch))
    df.keep_last_logits(cut)
    inputs = df.generate_inputs(whole, {"input_ids": np.arange(6).reshape(batch or 3, -1)})
    (logits, *presents), (last, *same) = whole.eval(inputs), cut.eval(inputs)
    np.testing.assert_allclose(last, logits[:, -1:], atol=1e-5)
    assert all(map(np.array_equal, presents, same))
    dots = [x for x in cut.get_main_module() if x.name == "dot"]
    assert ["new" in str(x.shape) for x in dots[-3:]] == [True, False, False]
    assert df.compile(cut, "ref").get_output_names() == ["logits"]

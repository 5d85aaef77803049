"""`dotfuse.generate`."""

from __future__ import annotations

import os
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from numbers import Integral
from typing import Any

import numpy as np

from dotfuse.dialects.dims import MAX_LENGTH, highest, is_open
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.arguments import as_argument, check_names, lens_of
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.keys import KEY
from dotfuse.dialects.state import State
from dotfuse.pipelines.evaluated import Evaluated
from dotfuse.runtime.executable import Executable
from dotfuse.tools.generation.choice import NO_TOKEN, Sampling
from dotfuse.tools.generation.engines import Engine, engine_of
from dotfuse.tools.generation.roles import Decoder, Role
from dotfuse.tools.generation.steps import Batch, Model, Steps

_MOST_RESERVED = 4096
"""With more new tokens than this allowed, a state of our own grows as it needs to."""
_PADDING_TOLERANCE = 0.05


def generate(
    executable: Executable | Evaluated,
    prompt_ids: Any,
    max_new_tokens: int = 20,
    *,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    eos_token_id: int | Sequence[int] | None = None,
    suppress_tokens: Sequence[int] | None = None,
    begin_suppress_tokens: Sequence[int] | None = None,
    inputs: Mapping[str, Any] | None = None,
    state: State | None = None,
    cache: bool = True,
) -> Iterator[Any]:
    """Runs a language model on a prompt, and yields each new token as an int.

    - `executable` is a compiled model that `keep_state` was applied to.
    - `prompt_ids` is a list of tokens, or a list of such lists. For several prompts it yields a
      list at each step, with None for the prompts that have ended.
    - It stops after `max_new_tokens`, or once it has yielded `eos_token_id`, which is one end token
      or a list of them.
    - It takes the likeliest token, unless one of these asks it to draw at random. `temperature`
      divides the logits, `top_k` keeps that many of the likeliest tokens, and `top_p` keeps the
      fewest whose chances add up to more than that. The same `seed` repeats the same draws.
    - `suppress_tokens` are never chosen, and `begin_suppress_tokens` are not chosen first.
    - `inputs` maps the names of the model's further inputs, such as an encoder's output, to arrays.
    - `state` is a `State` to go on from. Whenever a token is yielded, it holds the prompt and every
      token so far.
    - `cache` is as for `compile`, and applies to the small program that chooses the tokens.
    """
    engine, sampling = engine_of(executable, cache), Sampling(temperature, top_k, top_p)
    if not (isinstance(max_new_tokens, Integral) and max_new_tokens >= 0):
        raise InputError(f"max_new_tokens is {max_new_tokens!r}; give a whole number from 0 up")
    if seed is not None and not (isinstance(seed, Integral) and 0 <= seed < 2**64):
        raise InputError(f"the seed is {seed!r}; give a whole number from 0 to 2^64 - 1")
    is_growing = executable.new_state()._grows  # It raises if the model has no state.
    model = _model(engine, inputs or {})
    prompts, is_batch = _prompts(prompt_ids, model)
    batch, vocabulary = Batch.padded(prompts), model.decoder.vocabulary
    ends = set(_tokens("eos_token_id", eos_token_id, vocabulary))
    never = _tokens("suppress_tokens", suppress_tokens, vocabulary)
    not_first = _tokens("begin_suppress_tokens", begin_suppress_tokens, vocabulary)

    is_kept, length, limit = state is not None, batch.tokens.shape[1], _most_slots(model)
    if state is None:
        is_bounded = max_new_tokens <= _MOST_RESERVED or not is_growing
        capacity = max(min(length + max_new_tokens, limit), length)
        state = executable.new_state(capacity if is_bounded else None)
    else:
        _check_state(state, model, len(prompts))
    _check_room(state.length + length, limit)
    width = 0 if is_growing else _static_width(model, state)
    if batch.pads.any() and not _skips_padding(model, batch, width):
        warnings.warn(
            "padding before a prompt changes this model's logits, so the longer prompts are read "
            "one token at a time from where the shortest ends",
            stacklevel=2,
        )
        batch = Batch.cut(prompts)
    steps = Steps(model, batch, state, width, sampling, (never + not_first, never))
    seed = int.from_bytes(os.urandom(8)) if seed is None else int(seed)

    def chosen() -> Iterator[Array]:
        """Where it helps, a step is queued before the token that it takes is read."""
        wait = steps.begin(seed)
        for left in reversed(range(max(batch.delays) + max_new_tokens)):
            is_ahead = is_kept or (engine.is_asynchronous and left and steps.length < limit)
            if not is_ahead:
                yield wait()
            if is_ahead or left:
                _check_room(steps.length + 1, limit)
                wait, earlier = steps.advance(), wait
            if is_ahead:
                yield earlier()

    rows = _until_ended(_aligned(chosen(), batch.delays) if max_new_tokens else (), ends)
    return rows if is_batch else (token for (token,) in rows)


def _aligned(steps: Iterable[Array], delays: Sequence[int]) -> Iterator[list[int]]:
    """The first new token of every row, then the second, and so on."""
    recent: deque[list[int]] = deque(maxlen=max(delays) + 1)
    for chosen in steps:
        recent.append(chosen.tolist())
        if len(recent) == recent.maxlen:
            yield [recent[delay][row] for row, delay in enumerate(delays)]


def _until_ended(steps: Iterable[list[int]], ends: Set[int]) -> Iterator[list[int | None]]:
    ended: set[int] = set()
    for chosen in steps:
        tokens = [None if row in ended else x for row, x in enumerate(chosen)]
        if NO_TOKEN in tokens:
            raise InputError(
                "the model's logits are not finite; if it is quantized, `dotfuse verify --state` "
                "finds where a value overflows"
            )
        ended.update(row for row, token in enumerate(tokens) if token in ends)
        yield tokens
        if len(ended) == len(tokens):
            return


def _model(engine: Engine, inputs: Mapping[str, Any]) -> Model:
    if not isinstance(inputs, Mapping):
        raise InputError("give the further inputs as a dict by name")
    decoder = Decoder.of(engine.inputs, engine.outputs)
    if own := [name for name in decoder.names.values() if name in inputs]:
        raise InputError(f"generate makes {own[0]} itself; leave it out of the inputs")
    made = {*decoder.names.values(), *{KEY} - inputs.keys()}
    if missing := [name for name in engine.inputs if name not in made and name not in inputs]:
        raise InputError(
            f"the model also takes {missing[0]} {engine.inputs[missing[0]]}; give it with "
            f"inputs={{{missing[0]!r}: ...}}"
        )
    check_names({name: x for name, x in engine.inputs.items() if name not in made}, inputs)

    def placed(name: str, value: Any) -> Any:
        if not isinstance(value, np.ndarray | Sequence):
            return value
        shape = engine.inputs[name].with_lens(lens_of(name, value))
        return engine.upload(as_argument(name, shape, value))

    return Model(engine, decoder, {name: placed(name, value) for name, value in inputs.items()})


def _prompts(given: Any, model: Model) -> tuple[list[Array], bool]:
    """Each prompt's tokens, and whether they were given as a batch."""
    listed = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(listed, str) or not isinstance(listed, Sequence):
        raise InputError("give the prompt as a list of token ids, or a list of such lists")
    is_batch = len(listed) > 0 and np.ndim(listed[0]) > 0
    limit = model.engine.index_limits.get(model.decoder.names[Role.TOKENS], MAX_LENGTH)
    prompts = [_tokens("the prompt", x, limit) for x in (listed if is_batch else [listed])]
    if not all(prompts):
        raise InputError("a prompt is empty; give at least the model's start token")
    return list(map(np.array, prompts)), is_batch


def _tokens(label: str, given: Any, limit: int) -> list[int]:
    given = given.tolist() if hasattr(given, "tolist") else given
    tokens = [] if given is None else list(given) if isinstance(given, Sequence | Set) else [given]
    for token in tokens:
        if not (isinstance(token, int | np.integer) and 0 <= token < limit):
            raise InputError(f"{label} holds {token!r}, but a token is from 0 to {limit - 1}")
    return list(map(int, tokens))


def _most_slots(model: Model) -> int:
    """As the model's table of positions, or its static cache, allows."""
    names, limits = model.decoder.names, model.engine.index_limits
    roles = (Role.POSITIONS, Role.SLOTS, Role.START)
    bounds = [limits[names[role]] for role in roles if names.get(role) in limits]
    if Role.MASK in names:
        bounds.append(highest(model.decoder.shapes[Role.MASK].lens[1]))
    return min(bounds, default=MAX_LENGTH)


def _check_room(length: int, limit: int) -> None:
    if length > limit:
        raise InputError(
            f"the model has {limit} positions, and this needs {length}; give a shorter prompt, or "
            "ask for fewer new tokens"
        )


def _check_state(state: object, model: Model, rows: int) -> None:
    if not isinstance(state, State):
        raise InputError("give a state that the model's new_state() made")
    if state.length and rows > 1:
        raise InputError(
            "a batch cannot go on from a state, since its rows ended at different steps; reset the "
            "state, or give each prompt a state of its own"
        )
    if not state._grows and len(model.decoder.names) > 1:
        raise InputError(
            "a static cache does not tell how many tokens it holds, so generate cannot go on from "
            "one; leave out the state"
        )


def _static_width(model: Model, state: State) -> int:
    if (mask := model.decoder.shapes.get(Role.MASK)) is None:
        return 0
    return (state.capacity or 0) if is_open(mask.lens[1]) else mask.lens[1]


def _skips_padding(model: Model, batch: Batch, width: int) -> bool:
    """Tries a few tokens with padding before them and without."""
    if Role.MASK not in model.decoder.names:
        return False
    rows = len(batch.pads)
    tokens = np.repeat(batch.tokens[batch.pads.argmin(), None, -2:], rows, 0)
    results = []
    for pad in (0, 2):
        trial = Batch(np.pad(tokens, [(0, 0), (pad, 0)]), np.full(rows, pad))
        logits = model.read(trial, model.engine.new_state(width or 4), width)
        values = model.engine.fetch(logits)().astype(np.float32)
        results.append(values - values.mean(-1, keepdims=True))
    plain, padded = results
    return bool(np.linalg.norm(padded - plain) <= _PADDING_TOLERANCE * np.linalg.norm(plain))

"""A batch of prompts on its way through a model: the prompts' pass, and then single steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dotfuse.dialects.dims import highest
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.state import State
from dotfuse.tools.generation.choice import Sampling
from dotfuse.tools.generation.engines import Engine
from dotfuse.tools.generation.roles import Decoder, Role
from dotfuse.tools.generation.sampler import Sampler

_CHUNK_TOKENS = 4096
_CHUNK_LOGITS = 1 << 29
_LEAST_MASK = 1024


@dataclass(frozen=True)
class Batch:
    tokens: Array
    """A row for each prompt. Shorter ones are padded at the start."""
    pads: Array
    rests: Sequence[Array] = ()
    """If prompts are cut to one length and not padded, their other tokens, which steps feed in."""

    @staticmethod
    def cut(prompts: Sequence[Array]) -> Batch:
        length = min(map(len, prompts))
        tokens = np.stack([prompt[:length] for prompt in prompts])
        return Batch(tokens, np.zeros(len(prompts), np.int64), [x[length:] for x in prompts])

    @property
    def delays(self) -> list[int]:
        """For each row, the steps before it has a new token."""
        return list(map(len, self.rests)) or [0] * len(self.pads)

    @staticmethod
    def padded(prompts: Sequence[Array]) -> Batch:
        lengths = np.array([len(prompt) for prompt in prompts])
        pads = lengths.max() - lengths
        rows = [np.pad(prompt, (pad, 0)) for prompt, pad in zip(prompts, pads, strict=True)]
        return Batch(np.stack(rows), pads)


@dataclass(frozen=True)
class Model:
    engine: Engine
    decoder: Decoder
    given: Mapping[str, Any]
    """The inputs that every call gets as they are."""

    def read(self, batch: Batch, state: State, width: int) -> Any:
        """Gives the prompts to the model in chunks, and returns each row's last logits.

        The mask of a static cache has `width` columns. With 0, it grows with the state.
        """
        engine, decoder, rows = self.engine, self.decoder, len(batch.pads)
        budget = max(min(_CHUNK_TOKENS, _CHUNK_LOGITS // decoder.vocabulary) // rows, 1)
        start, unread = state.length, batch.tokens
        while unread.size:
            taken = (engine.inputs if start else engine.first_inputs)[decoder.names[Role.TOKENS]]
            tokens, unread = np.hsplit(unread, [min(highest(taken.lens[1]), budget)])
            end = start + tokens.shape[1]
            made = decoder.arguments(tokens, start, batch.pads, width or end)
            logits, start = engine.call({**self.given, **made}, state)[decoder.logits_position], end
        return engine.last_position(logits, self.last_logits(rows))

    def last_logits(self, rows: int) -> Shape:
        logits = self.decoder.logits
        return logits.with_lens((rows, *[1] * (logits.rank - 2), logits.lens[-1]))


class Steps:
    """`begin` and `advance` queue the choice of the next tokens, and give what waits for it."""

    def __init__(
        self,
        model: Model,
        batch: Batch,
        state: State,
        width: int,
        sampling: Sampling,
        suppressed: tuple[Sequence[int], Sequence[int]],
    ) -> None:
        """`suppressed` has the tokens that are never chosen first, and those never chosen later."""
        self._model, self._batch, self._state = model, batch, state
        self._engine, self._width, self._sampling = model.engine, width, sampling
        decoder = model.decoder
        types = {role: shape.dtype for role, shape in decoder.shapes.items()}
        mask = types.pop(Role.MASK, None)
        self._sampler = Sampler(
            model.last_logits(len(batch.pads)),
            sampling.method(decoder.vocabulary),
            tuple(types.items()),
            mask if width or batch.pads.any() else None,
            any(suppressed) or any(batch.delays),
        )
        self._sample = self._engine.prepare(self._sampler)
        self._biases = self._each_bias(*suppressed) if self._sampler.has_bias else iter(())
        self._inputs = dict(model.given)
        self._sampler_inputs: dict[str, Any] = {}
        self._results: list[Any] = []
        self._mask: Any = None
        self._mask_columns = 0
        self._held = state.length
        self.length = state.length + batch.tokens.shape[1]
        """The slots that are filled, once the prompts are read."""

    def begin(self, seed: int) -> Callable[[], Array]:
        engine, sampler, batch = self._engine, self._sampler, self._batch
        self._check_state()
        first = sampler.first_cursor(self._sampling, seed, self.length, batch.pads, self._width)
        cursor = engine.upload(first)
        for role, place in sampler.arguments().items():
            self._inputs[self._model.decoder.names[role]] = engine.view(cursor, *place)
        self._chosen, self._results = engine.view(cursor, *sampler.chosen()), [cursor]
        self._sampler_inputs["cursor"] = cursor
        return self._choose(self._model.read(batch, self._state, self._width))

    def advance(self) -> Callable[[], Array]:
        """The model takes the tokens that were chosen last."""
        self._check_state()
        with self._engine.together():
            outputs = self._engine.call(self._inputs, self._state)
            self.length += 1
            return self._choose(outputs[self._model.decoder.logits_position])

    def _check_state(self) -> None:
        if self._state.length != self._held:
            raise InputError(
                "the state was changed while generate was using it; call generate again"
            )

    def _choose(self, logits: Any) -> Callable[[], Array]:
        self._held = self._state.length
        if (bias := next(self._biases, None)) is not None:
            self._sampler_inputs["bias"] = self._engine.upload(bias)
        if Role.MASK in self._model.decoder.names:
            self._lengthen_mask()
        self._sample({**self._sampler_inputs, "logits": logits}, self._results)
        return self._engine.fetch(self._chosen)

    def _lengthen_mask(self) -> None:
        """The mask is a view of a longer buffer, so that the sampler's sizes seldom change."""
        engine, decoder, rows = self._engine, self._model.decoder, self._sampler.rows
        dtype, columns = decoder.shapes[Role.MASK].dtype, self._width or self.length + 1
        if columns > self._mask_columns:
            self._mask_columns = self._width or max(2 * columns, _LEAST_MASK)
            size = rows * self._mask_columns
            self._mask = engine.upload(np.ones(size, dtype.numpy))
            if self._sampler.mask is not None:
                self._sampler_inputs["places"] = engine.upload(np.arange(size, dtype=np.int32))
                self._results[1:] = [self._mask]
        mask = engine.view(self._mask, 0, Shape.unchecked(dtype, (rows, columns)))
        self._inputs[decoder.names[Role.MASK]] = mask

    def _each_bias(self, not_first: Sequence[int], not_later: Sequence[int]) -> Iterator[Array]:
        """What each step adds to the logits. The last one holds for all further steps."""
        batch, delays = self._batch, self._batch.delays
        for step in range(max(delays) + 2):
            bias = np.zeros((len(delays), self._model.decoder.vocabulary), np.float32)
            for row, delay in enumerate(delays):
                if step < delay:
                    bias[row] = -np.inf
                    bias[row, batch.rests[row][step]] = 0
                else:
                    bias[row, list(not_first if step == delay else not_later)] = -np.inf
            yield bias

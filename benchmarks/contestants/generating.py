"""dotfuse as a language model's engine."""

import statistics
import time

import numpy as np

import dotfuse as df
from benchmarks.decode_cases import DecodeCase, Figures
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.state import State
from dotfuse.runtime import timing

_WARM_TOKENS, _TIMED_TOKENS = 8, 48
_ROUNDS = 5


class Generating:
    def __init__(self, case: DecodeCase, target: str, precision: str) -> None:
        dims = {"batch_size": 1, "sequence_length": df.Dim(1, typical=case.context)}
        program = df.parse_onnx(case.onnx(precision), dims=dims)
        df.keep_state(program)
        df.keep_last_logits(program)
        self._case, self._executable = case, df.compile(program, target, cache=False)
        self._states = list(map(self._executable.new_state, case.capacities))
        self._prompt = case.tokens()[0, :-1].tolist()
        self._chosen = list(df.generate(self._executable, self._prompt, 2, cache=False))

    def logits(self) -> Array:
        """Also checks that `generate` chose the greatest, at a prompt's end and after a step."""
        state, context = self._states[0], self._case.context
        prompt, step = self._read(state), self._run(state, self._case.tokens()[:, -1:])
        state.truncate(context)
        greatest = prompt.argmax(), self._run(state, np.array([self._chosen[:1]])).argmax()
        if tuple(self._chosen) != greatest:
            raise RuntimeError(f"generate chose {self._chosen}, and the logits say {greatest}")
        return np.stack([prompt, step])

    def measure(self, profile: bool) -> Figures:
        figures, state = Figures(self._executable.device.name), self._states[0]
        figures.tokens = [
            statistics.median(self._token_time(x) for _ in range(_ROUNDS)) for x in self._states
        ]
        state.reset()
        prompt = np.array([self._prompt])
        inputs = _inputs(state, prompt)
        figures.prefill = timing.latency(self._executable, inputs, 0.3, state=state).median
        if profile:
            state.reset()
            figures.kernels["prefill"] = self._profile(state, prompt)
            self._read(state)
            figures.kernels["step"] = self._profile(state, self._case.tokens()[:, -1:])
        return figures

    def _token_time(self, state: State) -> float:
        state.reset()
        count = _WARM_TOKENS + _TIMED_TOKENS + 1
        tokens = df.generate(self._executable, self._prompt, count, state=state)
        times = [time.perf_counter() for _ in tokens]
        return (times[-1] - times[_WARM_TOKENS]) / _TIMED_TOKENS

    def _profile(self, state: State, ids: Array) -> list[tuple[str, float]]:
        kernels = timing.kernel_times(self._executable, _inputs(state, ids), 0.4, state=state)
        return [(kernel.name, kernel.seconds) for kernel in kernels]

    def _read(self, state: State) -> Array:
        state.reset()
        return self._run(state, np.array([self._prompt]))

    def _run(self, state: State, ids: Array) -> Array:
        return self._executable.run(_inputs(state, ids), state=state)[0].reshape(-1)


def _inputs(state: State, ids: Array) -> dict[str, Array]:
    end = state.length + ids.shape[1]
    mask, positions = np.ones((1, end), np.int64), np.arange(state.length, end)[None]
    return {"input_ids": ids, "attention_mask": mask, "position_ids": positions}

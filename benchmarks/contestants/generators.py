"""Engines that generate tokens greedily on the CPU."""

import itertools
import statistics
from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter

import numpy as np

import dotfuse as df
from benchmarks.contestants.base import Contestant, Timer
from benchmarks.results import Measure
from benchmarks.token_cases import CHECKED_STEPS, TokenCase, step_inputs
from dotfuse.dialects.ir.dtypes import Array

_PAST, _PRESENT = "past_key_values", "present"
_ERRORS_ONLY = 3


class _Generator(Contestant):
    def __init__(self, case: TokenCase) -> None:
        super().__init__()
        self._case = case

    @abstractmethod
    def _step(self, tokens: list[int], past: int) -> Array:
        """The logits after more tokens. With no past, it starts afresh."""

    def _tokens(self) -> Iterator[int]:
        fed, past = self._case.prompt, 0
        for _ in range(self._case.new_tokens):
            fed, past = [int(self._step(fed, past).argmax())], past + len(fed)
            yield fed[0]

    def output(self) -> Array:
        prompt = self._case.prompt
        logits = self._step(prompt[:-CHECKED_STEPS], 0)
        for past in range(len(prompt) - CHECKED_STEPS, len(prompt)):
            logits = self._step([prompt[past]], past)
        return logits

    def timers(self) -> dict[Measure, Timer]:
        def between_tokens(_: float) -> float:
            times = [perf_counter() for _ in self._tokens()]
            return statistics.median(after - before for before, after in itertools.pairwise(times))

        return {"host": between_tokens}


class Dotfuse(_Generator):
    def __init__(self, case: TokenCase, path: Path, threads: int) -> None:
        super().__init__(case)
        self._executable = df.load(path, threads=threads)
        self._state = self._executable.new_state(case.capacity)
        self.device = self._executable.device.name

    def _step(self, tokens: list[int], past: int) -> Array:
        self._state.truncate(past)
        inputs = step_inputs(tokens, past, self._executable.get_parameter_shapes())
        return np.asarray(self._executable.run(inputs, state=self._state)[0][0, -1])

    def _tokens(self) -> Iterator[int]:
        return df.generate(self._executable, self._case.prompt, self._case.new_tokens)

    def checked(self) -> Array:
        for got, want in itertools.islice(
            zip(self._tokens(), super()._tokens(), strict=True), CHECKED_STEPS
        ):
            if got != want:
                raise ValueError(f"generate gave the token {got}, and the logits favour {want}")
        return self.output()


class OnnxRuntime(_Generator):
    """The cache stays bound, and with GroupQueryAttention it is updated in place."""

    def __init__(self, case: TokenCase, model: Path, threads: int) -> None:
        import onnx
        import onnxruntime as ort

        graph = onnx.load(case.model, load_external_data=False).graph
        dims = next(x for x in graph.input if x.name.startswith(_PAST)).type.tensor_type.shape.dim
        heads, width = dims[1].dim_value, dims[3].dim_value
        graph = onnx.load(model, load_external_data=False).graph
        self._in_place = any(node.op_type == "GroupQueryAttention" for node in graph.node)
        super().__init__(case)
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, _ERRORS_ONLY
        options.add_free_dimension_override_by_name("batch_size", 1)
        self._session = ort.InferenceSession(model, options, enable_fallback=False)
        self._binding = self._session.io_binding()
        self._names = {x.name for x in self._session.get_inputs()}
        lens = (1, heads, case.capacity * self._in_place, width)
        self._empty = {
            name: ort.OrtValue.ortvalue_from_numpy(np.zeros(lens, np.float32))
            for name in sorted(self._names)
            if name.startswith(_PAST)
        }
        self._cache = list(self._empty.values())

    def _step(self, tokens: list[int], past: int) -> Array:
        binding = self._binding
        binding.bind_output("logits")
        for name, value in step_inputs(tokens, past, self._names).items():
            binding.bind_cpu_input(name, value)
        if not (past and self._in_place):
            for (name, empty), held in zip(self._empty.items(), self._cache, strict=True):
                binding.bind_ortvalue_input(name, held if past else empty)
                if self._in_place:
                    binding.bind_ortvalue_output(name.replace(_PAST, _PRESENT), empty)
                else:
                    binding.bind_output(name.replace(_PAST, _PRESENT))
        self._session.run_with_iobinding(binding)
        logits, *self._cache = binding.get_outputs()
        return np.asarray(logits.numpy()[0, -1])

"""onnxruntime's InferenceSession, for models whose inputs vary in shape."""

from __future__ import annotations

import inspect
import itertools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from dotfuse.builds import Builds
from dotfuse.dialects.dims import Dim
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.arguments import as_argument, check_names
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.keys import KEY
from dotfuse.dialects.ir.protocols import Target
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.onnx.model import Model, ModelSource
from dotfuse.dialects.program import Program
from dotfuse.onnxruntime.binding import IOBinding
from dotfuse.onnxruntime.metadata import ModelMetadata, NodeArg
from dotfuse.onnxruntime.options import (
    RunOptions,
    SessionOptions,
    check_not_terminated,
    checked_options,
    overridden_sizes,
    threads_of,
    with_initializers,
)
from dotfuse.onnxruntime.providers import (
    CPU,
    Providers,
    first_present,
    number_of,
    provider_of,
    wishes_of,
)
from dotfuse.onnxruntime.values import OrtValue, array_of
from dotfuse.pipelines.targets import get_target
from dotfuse.runtime.arrays import DeviceArray
from dotfuse.runtime.foreign import AnyArray

_NEUTRAL_KEYWORDS = ("disabled_optimizers", "enable_fallback")
_seed: int | None = None


def set_seed(seed: int) -> None:
    """Each session that is made afterwards draws the same random numbers as any other."""
    global _seed
    _seed = seed % 2**32


class InferenceSession:
    """Runs an ONNX model through onnxruntime's interface. The first call compiles the model.

    Its dimensions stay open, so that one compile serves every shape. Where one cannot, the session
    warns once, and then compiles for each size.

    - `path_or_bytes`, or `model`, is a path, the bytes of a file, or an `onnx.ModelProto`.
    - `sess_options`, `providers` and `provider_options` are as in onnxruntime.
    - `target` and `options` are as for `compile`. Without a target, the providers choose one.
    - `dims` and `data_folder` are as for `parse_onnx`.
    - `prepare` is a function that may change each `Program` before it is compiled, such as
      `quantize_fp16`.
    - `keep` is how many compiles stay loaded.

    Threads may share a session, and only a call that needs a compile waits for one. A pickled
    session holds its model and its compiles, and chooses a device again where it is unpickled.
    """

    _opens_dims = True

    def __init__(
        self,
        path_or_bytes: ModelSource | None = None,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        model: ModelSource | None = None,
        target: str | Target | None = None,
        dims: Mapping[str, int | Dim] | None = None,
        prepare: Callable[[Program], object] | None = None,
        keep: int = 16,
        data_folder: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        if (source := model if path_or_bytes is None else path_or_bytes) is None:
            raise InputError("give the session a model: a path, its bytes or a ModelProto")
        self._settings = checked_options(sess_options)
        self._model = with_initializers(self._settings, Model.open(source, data_folder))
        self._sizes = overridden_sizes(self._settings, self._model.proto.graph)
        self._dims, self._prepare, self._keep = {**self._sizes, **(dims or {})}, prepare, keep
        self._target, self._options = target, _target_options(target, options)
        self._wishes = wishes_of(providers, provider_options)
        self._outputs = [info.name for info in self._model.proto.graph.output]
        self._seed = _seed
        self._model.tensors.open_files(self._model.proto)
        self._open()

    def get_inputs(self) -> list[NodeArg]:
        """Returns the `name`, `type` and `shape` of each input that a call must give."""
        inputs, required = self._model.proto.graph.input, self._builds.required
        return [NodeArg.of(info, self._sizes) for info in inputs if info.name in required]

    def get_overridable_initializers(self) -> list[NodeArg]:
        inputs, required = self._model.proto.graph.input, self._builds.required
        return [NodeArg.of(info, self._sizes) for info in inputs if info.name not in required]

    def get_outputs(self) -> list[NodeArg]:
        """Returns the `name`, `type` and `shape` of each output."""
        return [NodeArg.of(info, self._sizes) for info in self._model.proto.graph.output]

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata.of(self._model.proto)

    def get_session_options(self) -> SessionOptions:
        return self._settings

    def get_providers(self) -> list[str]:
        """The one in use, and then the CPU, which onnxruntime always lists."""
        return list(dict.fromkeys([self._provider, CPU]))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        if self._provider == CPU or (device := self._builds.device) is None:
            return {CPU: {}}
        return {self._provider: {"device_id": str(number_of(device))}, CPU: {}}

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        self._target, self._wishes = None, wishes_of(providers, provider_options)
        self._open()

    def disable_fallback(self) -> None:
        """A session never changes its device after a failure."""

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Array]:
        """Calls the model, and returns a list of numpy arrays.

        `output_names` lists the outputs to return, and None means all of them. `input_feed` maps
        the name of each input to an array. `run_options` is as in onnxruntime.
        """
        check_not_terminated(run_options)
        return cast("list[Array]", self._call(output_names, input_feed, submits=False))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Array], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls `callback(results, user_data, error)`, with "" for no error."""

        def work(feed: Mapping[str, Any]) -> None:
            try:
                results, message = self.run(output_names, feed, run_options), ""
            except Exception as error:  # The callback is the only one who can be told.
                results, message = [], str(error) or repr(error)
            callback(results, user_data, message)

        threading.Thread(target=work, args=(dict(input_feed),)).start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        check_not_terminated(run_options)
        iobinding._run(partial(self._call, submits=True))

    def end_profiling(self) -> str:
        """The name of the profile, which is empty since none is written."""
        return ""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_builds": self._builds.executables(), "_calls": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()
        self._builds.adopt(state["_builds"])

    def _open(self) -> None:
        """Chooses the device, on which nothing is compiled yet."""
        target, options, provider = self._target, self._options, None
        if target is None and self._wishes:
            provider, device, wished = first_present(self._wishes)
            target, options = device.api, {**wished, **options}
            if not options.get("arch"):
                options = {"device": device, **options}
        if target is None or isinstance(target, str):
            target = get_target(target, **options)
        self._provider = provider or provider_of(target.name)
        self._calls = itertools.count()
        self._builds = Builds(
            self._model,
            target,
            self._prepare,
            self._dims,
            keep=max(self._keep, 1),
            opens=self._opens_dims,
            threads=threads_of(self._settings),
        )

    def _call(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], *, submits: bool
    ) -> list[AnyArray]:
        for name in names or ():
            if name not in self._outputs:
                known = ", ".join(self._outputs)
                raise InputError(f"there is no output named {name}; the outputs are {known}")
        arrays, key = self._arrays(feed), feed.get(KEY)
        if key is None and self._seed is not None:
            key = np.array([self._seed, next(self._calls) % 2**32], np.uint32)
        results = self._builds.call(arrays, key, submits=submits)
        return [results[self._outputs.index(name)] for name in names or self._outputs]

    def _arrays(self, feed: Mapping[str, Any]) -> dict[str, AnyArray]:
        """The inputs in the model's order and types. One that has an initializer is optional."""
        every, required = self._builds.declared, self._builds.required
        taken = {name: x for name, x in every.items() if name in required or name in feed}
        check_names(taken, {name: x for name, x in feed.items() if name != KEY})
        arrays: dict[str, AnyArray] = {}
        for name, declared in taken.items():
            if isinstance(value := array_of(feed[name]), DeviceArray):
                if value.device is self._builds.device and value.shape.dtype is declared.dtype:
                    arrays[name] = value
                    continue
                value = value.numpy()
            try:
                lens = np.shape(value)
            except ValueError as error:
                raise InputError(f"input '{name}' is not an array: {error}") from error
            arrays[name] = as_argument(name, Shape(declared.dtype, lens), value)
        return arrays


def _target_options(target: str | Target | None, given: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in given.items() if name not in _NEUTRAL_KEYWORDS}
    known = list(inspect.signature(get_target).parameters)[1:]
    if unknown := [name for name in options if name not in known]:
        raise InputError(f"a session has no option {unknown[0]}; a target has {', '.join(known)}")
    if options and not (target is None or isinstance(target, str)):
        raise InputError(f"give {', '.join(options)} to get_target when you make the target")
    return options

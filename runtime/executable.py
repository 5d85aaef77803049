"""A compiled model, ready to call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from dotfuse.dialects.device import Device
from dotfuse.dialects.dims import Dim
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.files import PathLike
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.keys import KEY, Keys
from dotfuse.dialects.ir.lengths import trim_results
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.state import State
from dotfuse.runtime import devices
from dotfuse.runtime.archive import Archive
from dotfuse.runtime.arrays import DeviceArray, download, pinned_array
from dotfuse.runtime.binding import Entries, bind_outputs, check_host_outputs
from dotfuse.runtime.calls import Loaded
from dotfuse.runtime.opening import open_queue
from dotfuse.runtime.signature import Signature
from dotfuse.runtime.state import DeviceState


def load(path: PathLike, *, device: Device | None = None, threads: int | None = None) -> Executable:
    """Opens a `.vmfb` on a device that can run it, and returns an `Executable`.

    The file holds native code, so load only what you trust. `device` is one of those that
    `dotfuse.runtime.devices.probe` lists, and by default the best that fits the file. `threads` is
    how many threads a model on the CPU uses, and by default there is one for each core.
    """
    executable = Executable(path, device=device, threads=threads)
    executable._open()
    return executable


class Executable:
    """A compiled model, which `compile` and `load` return.

    Making one directly is like calling `load` with the same `path`, `device` and `threads`, except
    that no device is opened before the first call. Threads may share an executable, and their calls
    take turns. It can be pickled, to send it to another process or machine.
    """

    def __init__(
        self, path: PathLike | Archive, *, device: Device | None = None, threads: int | None = None
    ) -> None:
        self._archive = path if isinstance(path, Archive) else Archive(path)
        self._device, self._threads = device, threads
        self._loaded: Loaded | None = None
        self._entries = Entries(self.signature.specializations)
        self._keys = Keys() if KEY in self.get_parameter_shapes() else None

    @property
    def signature(self) -> Signature:
        """What the file takes, gives and needs. Its `specializations` describe each function."""
        return self._archive.signature

    @property
    def device(self) -> Device:
        """The `Device` that it runs on."""
        return self._open().queue.found.device

    @property
    def dims(self) -> dict[str, Dim]:
        """The open dimensions, as a dict from each name to the `Dim` that calls must stay in."""
        return {dim.name: dim for dim in self.signature.specializations[0].dims}

    def get_parameter_shapes(self) -> dict[str, Shape]:
        """Returns the shape of each input, by its name.

        If the file was compiled for several shapes, these are the first. `signature` has them all.
        """
        return self.signature.specializations[0].input_shapes

    def get_output_shapes(self) -> list[Shape]:
        """Returns the shape of each output, in order, for the inputs of `get_parameter_shapes`."""
        return [output.shape for output in self.signature.specializations[0].outputs]

    def get_output_names(self) -> list[str]:
        """Returns the name of each output, in order."""
        return [output.name for output in self.signature.specializations[0].outputs]

    def new_state(self, capacity: int | None = None) -> State:
        """Returns an empty `State`, for a model that `keep_state` was applied to.

        `capacity` is the most positions that it may hold. By default it grows as needed.
        """
        function = self.signature.specializations[0]
        return DeviceState(function, self._entries.kinds, capacity)

    def run(
        self,
        inputs: Mapping[str, Any] | None = None,
        outputs: Sequence[Array] | None = None,
        *,
        state: State | None = None,
    ) -> list[Array]:
        """Calls the model, waits for it, and returns its outputs as a list of numpy arrays.

        - `inputs` maps each input's name to a `DeviceArray`, a CUDA tensor that supports DLPack, or
          anything that numpy can make an array of.
        - `outputs` is a list of numpy arrays to fill, in place of new ones.
        - `state` comes from `new_state`. A model that keeps a state needs one.
        """
        inputs, own = self._completed(inputs), cast("DeviceState | None", state)
        entry, loaded = self._entries.select(inputs, own), self._open()
        is_measured = bool(entry.specialization.inner_dims)
        if outputs is not None and not is_measured:
            check_host_outputs(entry, outputs)
        queue = loaded.queue
        with queue:
            entry, regions = loaded.call(entry, inputs, own)
            if outputs is not None and is_measured:
                check_host_outputs(entry, outputs)
            arrays = list(outputs or [np.empty(*layout) for layout in entry.output_layouts])
            download(queue, regions, arrays)
        self._archive.check()
        return trim_results(entry.output_names, arrays) if entry.is_trimmed else arrays

    def submit(
        self,
        inputs: Mapping[str, Any] | None = None,
        outputs: Sequence[Any] | None = None,
        *,
        state: State | None = None,
    ) -> list[DeviceArray]:
        """Queues a call, and returns its outputs as `DeviceArray`s that may not be filled yet.

        `inputs` and `state` are as for `run`. `outputs` is a list of `DeviceArray`s or CUDA tensors
        to fill, in place of new ones. It waits only where the model must read a condition or a
        length from the device. Unlike `run`, it does not trim an output that was padded because its
        length depends on the data.
        """
        inputs, own = self._completed(inputs), cast("DeviceState | None", state)
        entry, loaded = self._entries.select(inputs, own), self._open()
        queue, targets = loaded.queue, None
        with queue:
            if outputs is not None and not entry.specialization.inner_dims:
                targets = bind_outputs(entry, outputs, queue)
            entry, regions = loaded.call(entry, inputs, own, targets)
            if outputs is not None:
                targets = targets or bind_outputs(entry, outputs, queue)
                if apart := [(x, y) for x, y in zip(regions, targets, strict=True) if x != y]:
                    queue.copy(*zip(*apart, strict=True))
        shaped = zip(entry.output_shapes, targets or regions, strict=True)
        return [DeviceArray(shape, queue, region) for shape, region in shaped]

    def wait(self) -> None:
        """Waits until the device has done all the work that was queued on it so far."""
        queue = self._open().queue
        with queue:
            queue.finish()

    def to_device(self, array: Any) -> DeviceArray:
        """Copies an array to this model's device, and returns it as a `DeviceArray`."""
        return DeviceArray.from_host(array, self.device)

    def pinned_array(self, shape: Shape) -> Array:
        """Returns a numpy array of a `Shape`, in host memory that the device reaches directly.

        Its values are not set. As an input or an output of a call it is copied faster than any
        other array, and so are its contiguous views. Making one is slow, so use it many times.
        """
        return pinned_array(self._open().queue, shape)

    def save(self, path: PathLike) -> None:
        """Writes the `.vmfb`. If the weights are too large for it, an `.irpa` goes beside it."""
        self._archive.save(path)

    def __reduce__(self) -> tuple[object, ...]:
        """The files' content travels. The copy opens the best device of its own machine."""
        return partial(Executable, threads=self._threads), (self._archive,)

    def __deepcopy__(self, memo: object) -> Executable:
        return self

    def __repr__(self) -> str:
        return f"Executable({self.signature.target}, {self._entries})"

    def _placed(self, device: Device | None, threads: int | None) -> Executable:
        """The same file, to be opened on this device and with these threads."""
        return Executable(self._archive, device=device, threads=threads)

    def _completed(self, inputs: Mapping[str, Any] | None) -> Mapping[str, Any]:
        inputs = {} if inputs is None else inputs
        return inputs if self._keys is None else self._keys.supply(inputs)

    def _open(self) -> Loaded:
        self._archive.check()
        if self._loaded is None or self._loaded.queue.is_inherited:
            try:
                device = devices.choose(self.signature.devices, self._device)
            except InputError as error:
                raise InputError(f"cannot load {self._archive.name}: {error}") from error
            queue = open_queue(device, self._threads, owner=self)
            with queue:
                if self._loaded is None or self._loaded.queue.is_inherited:
                    self._loaded = Loaded(self._archive, queue)
        return self._loaded

"""onnxruntime's execution providers, each of which stands for a target."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, TypeAlias

from dotfuse.dialects.device import Api, Device
from dotfuse.dialects.errors import InputError
from dotfuse.onnxruntime.options import ignore
from dotfuse.pipelines.targets import known_devices
from dotfuse.runtime import devices

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]]
Wishes: TypeAlias = Sequence[tuple[str, int] | tuple[str, int, Mapping[str, Any]]]
"""Providers in order of preference, each with the number of a device and any options for its
target. A session that an earlier release pickled has none."""

CPU = "CPUExecutionProvider"
_APIS: dict[str, Api] = {
    "CUDAExecutionProvider": "cuda",
    "TensorrtExecutionProvider": "cuda",
    "MIGraphXExecutionProvider": "rocm",
    "ROCMExecutionProvider": "rocm",
    "WebGpuExecutionProvider": "vulkan",
    "DmlExecutionProvider": "vulkan",
    CPU: "cpu",
}
"""The first for an API is the name that it goes by."""

_NEUTRAL_OPTIONS = (
    "arena_extend_strategy",
    "cudnn_conv",
    "device_id",
    "do_copy_in_default_stream",
    "enable_cuda_graph",
    "gpu_mem_limit",
    "prefer_nhwc",
    "trt_engine_cache",
    "trt_max_workspace_size",
    "trt_timing_cache",
    "tunable_op",
    "use_arena",
    "use_tf32",
)
"""The beginnings of the keys that are honoured, or that tune only onnxruntime's own libraries."""


def get_all_providers() -> list[str]:
    return list(_APIS)


def get_available_providers() -> list[str]:
    """Best first. The CPU is the last, so a driver that only emulates a GPU is left out."""
    gpus = takewhile(lambda device: device.api != "cpu", known_devices())
    return [*dict.fromkeys(provider_of(device.api) for device in gpus), CPU]


def get_device() -> str:
    return "CPU" if get_available_providers() == [CPU] else "GPU"


def provider_of(api: str) -> str:
    return next((name for name, found in _APIS.items() if found == api), CPU)


def wishes_of(providers: Providers | None, options: Sequence[Mapping[str, Any]] | None) -> Wishes:
    """It warns of each option that is not honoured."""
    listed = [providers] if isinstance(providers, str) else list(providers or ())
    if options and len(options) != len(listed):
        raise InputError(f"give one dict in provider_options for each of {len(listed)} providers")
    wishes = []
    for position, provider in enumerate(listed):
        name, own = (provider, {}) if isinstance(provider, str) else provider
        given = {**own, **(options[position] if options else {})}
        for key, value in given.items():
            if not key.startswith(_NEUTRAL_OPTIONS) and _is_on(value):
                ignore(f"the option {key} of {name}")
        if not (number := str(given.get("device_id", 0))).isdecimal():
            raise InputError(f"the device_id of {name} is {number!r}; give a number from 0")
        wished = {"tf32": True} if _is_on(given.get("use_tf32", 0)) else {}
        wishes.append((name, int(number), wished))
    return wishes


def _is_on(value: object) -> bool:
    return str(value).lower() not in ("0", "false")


def first_present(wishes: Wishes) -> tuple[str, Device, Mapping[str, Any]]:
    """The first provider that has a device here, or else the CPU, with a warning."""
    skipped = []
    for name, number, *options in [*wishes, (CPU, 0)]:  # noqa: B007
        if name in _APIS and devices.probe(_APIS[name]):
            break
        skipped.append(name)
    if skipped and name == CPU:
        message = f"dotfuse has no device for {', '.join(skipped)} here, and uses the CPU"
        warnings.warn(message, stacklevel=2)
    return name, numbered(_APIS[name], 0 if name == CPU else number), dict(*options)


def numbered(api: Api, number: int) -> Device:
    devices.best(api)
    present = devices.probe(api)
    if not 0 <= number < len(present):
        raise InputError(f"there is no {api} device {number}; `dotfuse devices` lists what is")
    return present[number]


def number_of(device: Device) -> int:
    located = devices.locate(device).device
    return next(i for i, found in enumerate(devices.probe(device.api)) if found is located)

"""Finding the devices of this machine, and one that can run a given file."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from importlib import import_module

from dotfuse.dialects.device import APIS, Api, Device
from dotfuse.dialects.errors import DeviceError, InputError
from dotfuse.runtime.driver import Driver
from dotfuse.runtime.found import Found


@cache
def driver_of(api: Api) -> Driver:
    driver: Driver = import_module(f"dotfuse.runtime.{api}").DRIVER
    return driver


def probe(api: Api | None = None) -> list[Device]:
    """Returns each `Device` in this machine, best first, or only those of the target `api`.

    Vulkan drivers that run on the CPU come after the CPU itself.
    """
    found = [item for name in ([api] if api else reversed(APIS)) for item in _search(name)[0]]
    return [item.device for item in sorted(found, key=lambda item: item.kind)]


def best(api: Api) -> Device:
    """The best device of a target, or a DeviceError that says why there is none."""
    if devices := probe(api):
        return devices[0]
    raise DeviceError(f"no {api} device: {_search(api)[1]}")


def locate(device: Device) -> Found:
    """Where a probed device is. Equal cards are told apart by the identity of their records."""
    best(device.api)
    equal = [item for item in _search(device.api)[0] if item.device == device]
    if not equal:
        raise InputError(f"{device.name} is not in this machine; `dotfuse devices` lists what is")
    return next((item for item in equal if item.device is device), equal[0])


def choose(needs: Sequence[Device], device: Device | None = None) -> Device:
    """The best device that meets one of `needs`, or `device` if it does."""
    candidates = [device] if device else [best(needs[0].api), *probe(needs[0].api)[1:]]
    for candidate in candidates:
        if any(not shortcomings(candidate, need) for need in needs):
            return candidate
    first = candidates[0]
    built_for = " or ".join(need.arch or need.name for need in needs)
    lacks = min((shortcomings(first, need) for need in needs), key=len)
    raise InputError(
        f"it was compiled for {built_for}, and {first.name} lacks {'; '.join(lacks)}. "
        "Compile the model again on this machine, or for it with --arch"
    )


def architecture_for(needs: Sequence[Device], device: Device) -> int:
    """The position of the first of `needs` that a device meets."""
    return next(position for position, need in enumerate(needs) if not shortcomings(device, need))


def shortcomings(device: Device, need: Device) -> list[str]:
    """What code that was compiled for `need` would miss on `device`."""
    if device.api != need.api:
        return [f"the {need.api} interface"]
    return driver_of(need.api).shortcomings(device, need)


@cache
def _search(api: Api) -> tuple[list[Found], str]:
    """The devices of one interface, and the reason if there is none."""
    try:
        found = driver_of(api).find()
        return found, "; ".join(driver_of(api).passed_over()) or "its driver reports no device"
    except DeviceError as error:
        return [], str(error)

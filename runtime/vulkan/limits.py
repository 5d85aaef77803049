"""A device's limits on buffers. Beyond them a driver refuses nothing, and may do anything."""

from __future__ import annotations

from collections.abc import Iterable

from dotfuse.dialects.device import Device
from dotfuse.dialects.dims import is_open
from dotfuse.dialects.errors import UnsupportedError
from dotfuse.runtime.plan import Launch


def is_lenient(device: Device) -> bool:
    """lavapipe states limits on sizes, but its buffers are the host's memory and have none."""
    return device.name.startswith("llvmpipe")


def check_bindings(device: Device, launches: Iterable[Launch]) -> None:
    """Checks every offset, and the sizes that are not open."""
    for launch in launches:
        for place, size in zip(launch.buffers, launch.sizes, strict=True):
            if not is_open(size):
                check_size(device, launch, size)
            if place.offset % device.binding_alignment:
                raise UnsupportedError(
                    f"{launch.kernel} binds a tensor at byte {place.offset}, and {device.name} "
                    f"takes only multiples of {device.binding_alignment} "
                    "(minStorageBufferOffsetAlignment); compile the model again on this machine"
                )


def check_size(device: Device, launch: Launch, size: int) -> None:
    if 0 < device.largest_binding < size and not is_lenient(device):
        raise UnsupportedError(
            f"{launch.kernel} binds a tensor of {size:,} bytes, and {device.name} takes at most "
            f"{device.largest_binding:,} (maxStorageBufferRange); use smaller inputs or a narrower "
            "type. Weights are split to fit if the model is compiled on this machine"
        )

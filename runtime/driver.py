"""What the runtime needs of one API. Each API has a folder of its name, which defines `DRIVER`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar

from dotfuse.dialects.device import Device
from dotfuse.runtime.archive import Archive
from dotfuse.runtime.found import Found
from dotfuse.runtime.queues import Queue
from dotfuse.runtime.runner import Runner


class Driver(ABC):
    is_host: ClassVar[bool] = False
    """Whether its device is this process's own threads, which can be opened any number of times."""

    @abstractmethod
    def find(self) -> list[Found]:
        """The devices present. It raises DeviceError to say why there is none."""

    def passed_over(self) -> list[str]:
        """For each device that `find` left out, the reason."""
        return []

    @abstractmethod
    def shortcomings(self, device: Device, need: Device) -> list[str]:
        """What code that was compiled for `need` would miss on `device`."""

    @abstractmethod
    def open(self, found: Found, threads: int) -> Queue:
        """`threads` is 0 unless the device is the host."""

    @abstractmethod
    def load(self, archive: Archive, queue: Queue) -> Runner:
        """Puts a file on a queue that `open` gave."""


def workgroup_shortcomings(device: Device, need: Device) -> list[str]:
    """The shortcomings that any GPU may have, in the memory and threads of a workgroup."""
    lacks = []
    if device.workgroup_memory < need.workgroup_memory:
        lacks.append(f"{need.workgroup_memory} bytes of workgroup memory")
    if device.max_workgroup_threads < need.max_workgroup_threads:
        lacks.append(f"workgroups of {need.max_workgroup_threads} threads")
    return lacks

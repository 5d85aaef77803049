"""AMD cards, through IREE's HIP driver."""

from __future__ import annotations

from dotfuse.dialects.device import Device
from dotfuse.runtime.driver import Driver
from dotfuse.runtime.found import Found
from dotfuse.runtime.hal.queue import HalQueue, device_at
from dotfuse.runtime.queues import Queue
from dotfuse.runtime.rocm import probe


class Rocm(Driver):
    def find(self) -> list[Found]:
        return probe.find()

    def shortcomings(self, device: Device, need: Device) -> list[str]:
        return [] if device.arch == need.arch else [f"that architecture (it is {device.arch})"]

    def open(self, found: Found, threads: int) -> Queue:
        return HalQueue(found, device_at(f"hip://{found.ordinal}"))


DRIVER = Rocm()

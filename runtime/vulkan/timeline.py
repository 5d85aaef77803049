"""Submitting numbered work, and learning how far the device has come."""

from __future__ import annotations

from ctypes import addressof, byref, c_uint64, c_void_p

from dotfuse.runtime.vulkan import api
from dotfuse.runtime.vulkan.device import LogicalDevice

_TIMELINE = 1


class Timeline:
    """Each submission sets one semaphore to its own number as it ends."""

    def __init__(self, device: LogicalDevice) -> None:
        self._device = device
        kind = api.SemaphoreKind(kind=_TIMELINE)
        self._semaphore = device.create("Semaphore", api.SemaphoreInfo(next=kind))
        semaphores, self._value = api.array(c_void_p, [self._semaphore]), (c_uint64 * 1)()
        values = api.SignalledValues(values_count=1, values=self._value)
        self._submission = api.SubmitInfo(next=values, signals_count=1, signals=semaphores)
        self._waiting = api.WaitInfo(semaphores_count=1, semaphores=semaphores, values=self._value)
        self._submitted = self._reached = 0

    def submit(self, commands: list[c_void_p], number: int) -> None:
        """Empties the list as the driver takes it, so that Ctrl-C loses and repeats no work."""
        submission, listed = self._submission, (c_void_p * len(commands))(*commands)
        submission.commands_count, submission.commands = len(listed), addressof(listed)
        self._value[0] = number
        submit, arguments = self._device.vk.vkQueueSubmit, (1, byref(submission), None)
        # First, since Python notices Ctrl-C only after the driver has taken the work.
        earlier, self._submitted = self._submitted, number
        del commands[:]
        if result := submit(self._device.queue, *arguments):
            self._submitted = earlier
            raise api.failure("vkQueueSubmit", result)

    def has_reached(self, number: int, timeout: int) -> bool:
        """Waits for it no longer than `timeout` nanoseconds. One that was never made is skipped."""
        number, device = min(number, self._submitted), self._device.handle
        if number <= self._reached:
            return True
        if timeout:
            self._value[0] = number
            if not api.check("vkWaitSemaphores", device, byref(self._waiting), c_uint64(timeout)):
                self._reached = number
        else:
            api.check("vkGetSemaphoreCounterValue", device, self._semaphore, self._value)
            self._reached = max(self._reached, self._value[0])
        return number <= self._reached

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
        self._semaphores = semaphores = api.array(c_void_p, [self._semaphore])
        self._value = (c_uint64 * 1)()
        values = api.SignalledValues(values_count=1, values=self._value)
        self._submission = api.SubmitInfo(next=values, signals_count=1, signals=semaphores)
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
        """Waits for it no longer than `timeout` nanoseconds. One that was never made is skipped.

        Several threads may ask at once, while none submits.
        """
        number, device = min(number, self._submitted), self._device.handle
        if number <= self._reached:
            return True
        value = (c_uint64 * 1)(number)
        if timeout:
            waiting = api.WaitInfo(semaphores_count=1, semaphores=self._semaphores, values=value)
            if api.check("vkWaitSemaphores", device, byref(waiting), c_uint64(timeout)):
                return False
        else:
            api.check("vkGetSemaphoreCounterValue", device, self._semaphore, value)
        self._reached = max(self._reached, value[0])
        return number <= value[0]

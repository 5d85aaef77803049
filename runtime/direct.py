"""Following plans on a device whose driver we call ourselves, with no help from IREE."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from dotfuse.runtime.archive import Archive
from dotfuse.runtime.hal.bridge import Bridge
from dotfuse.runtime.memory import Region
from dotfuse.runtime.plan import Constant, Invoke, Launch, Plan
from dotfuse.runtime.queues import Queue
from dotfuse.runtime.runner import Runner

_UPLOAD_BYTES = 8 << 20


class DirectRunner(Runner):
    def __init__(self, archive: Archive, queue: Queue) -> None:
        self._archive, self._queue = archive, queue
        self._constants: dict[Constant, Region] = {}

    def prepare(self, plan: Plan) -> bool:
        if plan.constants is None:
            return False
        self._load(command for command in plan.commands if isinstance(command, Launch))
        for constant in plan.constants:
            if constant not in self._constants:  # Specializations share their weights.
                self._constants[constant] = self._upload(constant)
        return True

    def _constants_of(self, plan: Plan) -> list[Region]:
        return [self._constants[constant] for constant in plan.constants or ()]

    def invoke(self, call: Invoke, slots: Sequence[Region]) -> None:
        self._bridge.invoke(call, slots)

    @abstractmethod
    def _load(self, launches: Iterable[Launch]) -> None:
        """Has the driver compile their kernels."""

    @abstractmethod
    def open_in_iree(self) -> Any:
        """The same device, as IREE's own driver opens it."""

    @cached_property
    def _bridge(self) -> Bridge:
        return Bridge(self._archive, self._queue, self.open_in_iree())

    def _upload(self, constant: Constant) -> Region:
        data = self._archive.read_constant(constant)
        region = self._queue.pool.take_for_good(constant.size)
        for start in range(0, constant.size, _UPLOAD_BYTES):
            piece = data[start : start + _UPLOAD_BYTES]
            self._queue.upload([piece], [region.part(start, piece.size)])
            self._archive.release_pages()
        return region

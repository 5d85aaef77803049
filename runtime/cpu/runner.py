"""Following a plan on the CPU with a team of our own threads."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial

from dotfuse.dialects.dims import Sizes
from dotfuse.runtime.archive import Archive
from dotfuse.runtime.cpu.library import Library
from dotfuse.runtime.cpu.queue import HostQueue
from dotfuse.runtime.cpu.table import Table
from dotfuse.runtime.cpu.team import TEAM_KERNEL, Team
from dotfuse.runtime.hal.context import Context
from dotfuse.runtime.memory import Launcher, Region
from dotfuse.runtime.runner import Excerpt

_BUNDLE = "bundle"
"""How the names of the members that hold scheduled kernels begin."""


def runner_for(archive: Archive, queue: HostQueue) -> Context:
    if sys.platform == "linux":
        names = (name for name in archive.members if name.startswith(_BUNDLE))
        libraries = [Library(archive.read_member(name)) for name in names]
        for library in libraries:
            if TEAM_KERNEL in library.kernels:
                return TeamRunner(archive, queue, libraries, queue.team(library))
    return Context(archive, queue)


class TeamRunner(Context):
    """A run that holds a kernel of the portable route is still left to IREE."""

    def __init__(
        self, archive: Archive, queue: HostQueue, libraries: Sequence[Library], team: Team
    ) -> None:
        super().__init__(archive, queue)
        self._archive, self._libraries, self._team = archive, libraries, team
        self._kernels = {name: at for x in libraries for name, at in x.kernels.items()}
        self._tables: dict[tuple[str, int, int, int], Table | None] = {}

    def record(self, excerpt: Excerpt, slots: Sequence[Region], sizes: Sizes) -> Launcher:
        key = excerpt.function, excerpt.first, len(excerpt.commands), excerpt.times
        if key not in self._tables:
            self._tables[key] = self._table_of(excerpt, len(slots))
        if (table := self._tables[key]) is None:
            return super().record(excerpt, slots, sizes)
        return partial(table.run, self._team, table.numbers_at(sizes), sizes)

    def _table_of(self, excerpt: Excerpt, slots: int) -> Table | None:
        if any(x.kernel not in self._kernels for stage in excerpt.stages for x in stage.launches):
            return None
        weights = enumerate(map(self._archive.read_constant, excerpt.plan.constants or ()), slots)
        return Table([*excerpt.stages] * excerpt.times, self._kernels, dict(weights))

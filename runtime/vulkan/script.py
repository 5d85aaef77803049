"""What all recordings of a run share: its launches, numbered by their form and their buffers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from dotfuse.runtime.plan import Launch, Stage

Form: TypeAlias = tuple[str, tuple[int, ...], tuple[int, ...]]
"""A kernel, a grid and push constants, which the like launches of a model's layers share."""


class Script:
    """Launches on the same buffers share a descriptor set, as the size classes of one kernel do."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        forms: dict[Form, int] = {}
        sets: dict[object, int] = {}
        self.launches = [launch for stage in stages for launch in stage.launches]
        self.forms: list[Launch] = []
        """A launch of each form."""
        self.sets: list[Launch] = []
        """A launch that takes each descriptor set."""
        self.stages: list[tuple[list[tuple[int, int]], Stage | None]] = []
        """The numbers of each launch's form and set, and the stage's other commands."""
        for stage in stages:
            numbered = []
            for x in stage.launches:
                form = forms.setdefault((x.kernel, x.grid, x.constants), len(forms))
                number = sets.setdefault((x.buffers, x.sizes), len(sets))
                self.forms[form : form + 1], self.sets[number : number + 1] = [x], [x]
                numbered.append((form, number))
            rest = replace(stage, launches=())
            self.stages.append((numbered, rest if rest.commands else None))

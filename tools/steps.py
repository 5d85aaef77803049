"""Valid inputs for a run of calls that share a state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dotfuse.dialects.dims import Dim, Sizes, dims_in
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.generate import generate_arguments
from dotfuse.dialects.ir.arguments import bind_arguments, check_names, lens_of
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.tools.generation.roles import Decoder, Role

if TYPE_CHECKING:
    from dotfuse.dialects.program import Program
    from dotfuse.runtime.signature import Specialization


def describe_functions(program: Program) -> list[Specialization]:
    """The functions that a compile of a stateful program would make."""
    from dotfuse.pipelines.state import functions_of
    from dotfuse.runtime.signature import Specialization

    functions = functions_of(program.get_main_module())
    return [Specialization.of(x.main, state=x.carried) for x in functions]


class Step(NamedTuple):
    inputs: dict[str, Array]
    added: int
    """How many positions it adds to the state. This is 1 if the state does not grow."""


class Steps:
    """A decoder's mask and positions follow the calls, and other inputs are generated.

    Given inputs serve the first call, and later ones too unless their lengths depend on the call.
    """

    def __init__(
        self,
        functions: Sequence[Specialization],
        given: Mapping[str, Any],
        seed: int,
        pinned: Mapping[str, int] = {},
    ) -> None:
        self._later, self._given, self._seed = functions[0], given, seed
        self._first = first = functions[-1] if functions[-1].is_for_empty_state else functions[0]
        check_names(first.input_shapes, {**first.input_shapes, **given})
        self._decoder = None
        with suppress(InputError):
            outputs = {x.name: x.shape for x in first.outputs}
            self._decoder = Decoder.of(first.input_shapes, outputs)
        self.past = dims_in(x.before.lens[x.axis] for x in self._later.state if x.axis is not None)
        """The dimensions that are the state's length."""
        lengths = [*self.past, self._gain(first)]
        if self._decoder and self.past and (mask := self._decoder.shapes.get(Role.MASK)):
            lengths.append(mask.lens[1])
        self.varying = {dim.name for dim in dims_in(lengths)}
        """The names of the dimensions that differ from call to call."""
        self._lens = {name: lens_of(name, value) for name, value in given.items()}
        self._sizes = _sizes(first, self._lens, {**pinned, **{x.name: 0 for x in self.past}})

    @property
    def capacity(self) -> int | None:
        """The capacity to give the state: the length of a static cache, if no input gives that."""
        taken = dims_in(n for x in self._first.inputs for n in x.shape.lens)
        own = (dim for x in self._first.state for dim in x.before.dims)
        return next((self._sizes[x] for x in own if x not in (*taken, *self.past)), None)

    def first(self) -> Step:
        """The call on an empty state, at the sizes that were asked for or else at typical ones."""
        return self._step(self._first, self._sizes, self._given, 0)

    def after(self, held: int, count: int, number: int = 0) -> Step:
        """A call on a state of `held` positions. It adds as near to `count` as the model allows.

        Each `number` has other data. It raises SizeError if the model takes no such call.
        """
        function = self._later if held else self._first
        gain = self._gain(function)
        roles = self._decoder.names.values() if self._decoder else ()
        kept = {
            name: value
            for name, value in self._given.items()
            if name not in roles
            and self.varying.isdisjoint(dim.name for dim in function.input_shapes[name].dims)
        }
        wanted = {
            name: size for name, size in self._sizes.by_name.items() if name not in self.varying
        }
        wanted |= {dim.name: held for dim in self.past}
        if isinstance(gain, Dim):
            wanted[gain.name] = min(max(count, gain.min), gain.max)
        sizes = _sizes(function, {name: self._lens[name] for name in kept}, wanted)
        return self._step(function, sizes, kept, held, number)

    def _gain(self, function: Specialization) -> int:
        if self._decoder:
            return function.input_shapes[self._decoder.names[Role.TOKENS]].lens[1]
        growing = ((x, x.axis) for x in function.state if x.axis is not None)
        return next((x.after.lens[axis] - x.before.lens[axis] for x, axis in growing), 1)

    def _step(
        self,
        function: Specialization,
        sizes: Sizes,
        given: Mapping[str, Any],
        held: int,
        number: int = 0,
    ) -> Step:
        shapes = {x.name: x.shape.with_dims(sizes.by_name) for x in function.inputs}
        limits = {x.name: sizes[x.safe_limit] for x in function.inputs if x.safe_limit is not None}
        positive = [x.name for x in function.inputs if x.positive]
        inputs = generate_arguments(
            shapes, given, self._seed + number, limits=limits, positive=positive
        )
        if decoder := self._decoder:
            tokens = np.asarray(inputs[decoder.names[Role.TOKENS]])
            width = held + tokens.shape[1]
            if Role.MASK in decoder.names and not self.past:
                width = shapes[decoder.names[Role.MASK]].lens[1]
            made = decoder.arguments(tokens, held, np.zeros(len(tokens), np.int64), width)
            inputs |= {name: value for name, value in made.items() if name not in given}
            shapes |= {name: shapes[name].with_lens(x.shape) for name, x in made.items()}
        return Step(bind_arguments(shapes, inputs), sizes[self._gain(function)])


def _sizes(
    function: Specialization, lens: Mapping[str, Sequence[int]], wanted: Mapping[str, int]
) -> Sizes:
    own = {dim.name for dim in function.dims}
    return function.binder().complete(lens, {x: size for x, size in wanted.items() if x in own})

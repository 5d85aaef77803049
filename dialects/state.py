"""Marking a program's state, and what users may do with one, wherever its tensors are."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from numbers import Integral

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.dims import dims_in, equal, is_open, possibly
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.builtins import Return
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ir.ties import Carried
from dotfuse.dialects.program import Program

_CONVENTIONS = (
    (r"^present(_key_values)?", "past_key_values"),
    (r"present", "past"),
    (r"^(new|next|updated)_", ""),
    (r"_out$", "_in"),
    (r"_out$", ""),
    (r"^([hc])_?n$", r"\g<1>0"),
    (r"^([hc]|state)_?[nN]$", r"\1"),
)
"""How exporters derive an input's name from that of the output which feeds it."""
FLAG = "use_cache_branch"


def keep_state(program: Program, ties: Mapping[str, str] | None = None) -> None:
    """Changes a program, in place, so that some outputs become the next call's inputs.

    Those tensors then stay on the device, in a `State`, and calls neither take nor return them.
    `ties` maps the name of each such output to the name of its input. By default they are paired by
    the names that exporters use, such as `present.0.key` and `past_key_values.0.key`.
    """
    if not isinstance(program, Program) or program.is_compiled():
        raise InputError("keep_state takes a Program that is not compiled yet")
    main, inputs = program.get_main_module(), program.get_parameter_shapes()
    outputs = dict(zip(program.get_output_names(), program.get_output_shapes(), strict=True))
    ties = _by_convention(inputs, outputs) if ties is None else ties
    _check(ties, inputs, outputs)
    flag = inputs.get(FLAG)
    has_flag = flag is not None and flag.dtype is DType.BOOL and flag.elements == 1
    state = tuple(ties.get(name, "") for name in outputs)
    if not isinstance(main.last.op, Return):
        last = main.last
        main.add_return(Builder(main).unpack(last) if last.shape.is_tuple else [last])
    main.replace_instruction(
        main.last, Return(tuple(outputs), state, FLAG * has_flag), *main.results
    )


def _by_convention(inputs: Mapping[str, Shape], outputs: Mapping[str, Shape]) -> dict[str, str]:
    ties: dict[str, str] = {}
    for output in outputs:
        for name in (re.sub(*convention, output) for convention in _CONVENTIONS):
            if name != output and name in inputs and name not in ties.values():
                ties.setdefault(output, name)
    if not ties:
        raise InputError(
            "no output is named after an input, as present.0.key is after past_key_values.0.key. "
            "Name the pairs with --state OUTPUT=INPUT (in Python, keep_state(p, {output: input})). "
            f"The outputs are {_listed(outputs)}, and the inputs are {_listed(inputs)}"
        )
    return ties


def _check(
    ties: Mapping[str, str], inputs: Mapping[str, Shape], outputs: Mapping[str, Shape]
) -> None:
    if not isinstance(ties, Mapping) or not ties:
        raise InputError("give the state as a dict with an input's name by each output's")
    for output, name in ties.items():
        for role, wanted, known in (("output", output, outputs), ("input", name, inputs)):
            if wanted not in known:
                raise InputError(f"there is no {role} '{wanted}'; the {role}s are {_listed(known)}")
        before, after = inputs[name], outputs[output]
        pairs = zip(before.lens, after.lens, strict=False)
        fits = all(is_open(old) or possibly(equal(old, new)) for old, new in pairs)
        if (before.dtype, before.rank) != (after.dtype, after.rank) or not fits:
            raise InputError(
                f"the output {output} is {after}, so it cannot become the input {name}, which is "
                f"{before}; an axis that grows must be left open"
            )
    if len(set(ties.values())) < len(ties):
        raise InputError("two outputs are tied to one input; tie each input once")


def _listed(names: Mapping[str, object]) -> str:
    shown = list(names)[:8]
    return ", ".join(shown) + f" and {len(names) - len(shown)} more" * (len(names) > len(shown))


class State(ABC):
    """The tensors that a model carries from one call to the next, such as a key-value cache.

    `Executable.new_state` makes one. A tensor that grows starts empty, and any other as zeros.
    """

    def __init__(self, carried: Sequence[Carried], capacity: int | None) -> None:
        if not carried:
            raise InputError("the model has no state; call keep_state before compiling it")
        if capacity is not None and not (isinstance(capacity, Integral) and capacity > 0):
            raise InputError(f"the capacity must be a whole number above 0, not {capacity!r}")
        self._carried, self._capacity = carried, capacity

    @property
    def capacity(self) -> int | None:
        """The greatest length that it may reach, or None if it grows as needed."""
        return self._capacity

    @property
    def _grows(self) -> bool:
        return any(tensor.axis is not None for tensor in self._carried)

    @property
    def _can_be_cut(self) -> bool:
        return not any(map(_forgets, self._carried))

    @property
    @abstractmethod
    def length(self) -> int:
        """How many positions, such as tokens, it holds. This is 0 if none of its tensors grows."""

    @abstractmethod
    def reset(self) -> None:
        """Makes it as it was when it was new. The next call may have another batch size."""

    def truncate(self, length: int) -> None:
        """Keeps only the first `length` positions, as if the later ones had never been given."""
        if not (isinstance(length, Integral) and 0 <= length <= self.length):
            raise InputError(f"the state holds {self.length} positions, and cannot keep {length!r}")
        if length == 0:
            self.reset()
        elif length < self.length:
            if stuck := next(filter(_forgets, self._carried), None):
                raise InputError(
                    f"the state cannot be cut back, since each call replaces what {stuck.name} "
                    "held; reset it, and give the earlier inputs again"
                )
            self._cut(int(length))

    @abstractmethod
    def _cut(self, length: int) -> None: ...

    def _check_room(self, length: int) -> None:
        if self._capacity is not None and length > self._capacity:
            raise InputError(
                f"the state is full: it holds {self.length} of {self._capacity} positions, and "
                f"this call adds {length - self.length}. Truncate or reset it, or make one with a "
                "larger capacity"
            )

    def __repr__(self) -> str:
        return f"State(length={self.length}, capacity={self._capacity})"


def _forgets(tensor: Carried) -> bool:
    """Whether a call loses some of what it held, as a recurrent state or a sliding window does."""
    if tensor.axis is None:
        return tensor.is_written and tensor.before == tensor.after
    before = tensor.before.lens[tensor.axis]
    return bool({*dims_in([before])} & {*dims_in([tensor.after.lens[tensor.axis] - before])})


def check_given(state: object, kind: type[State] | None) -> None:
    """Refuses a call without the kind of state that the model needs, or with one too many."""
    if kind is None and state is not None:
        raise InputError("the model has no state; call keep_state before compiling it")
    if kind is not None and not isinstance(state, kind):
        raise InputError("the model keeps a state; make one with its new_state(), and give state=")

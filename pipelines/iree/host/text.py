"""Writing a function of the `hal` dialect as text."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from dotfuse.dialects.dims import Condition, Dim, Open
from dotfuse.dialects.dims.algebra import operation_of

DEVICE = "@__device_0"
"""The global in which IREE keeps the module's device."""

QUEUE = "<%device : !hal.device> affinity(%anywhere)"
"""How every op on the device's queue begins."""

ON_DEVICE = '"DeviceVisible|DeviceLocal"'
USAGE = "Transfer|DispatchStorage"
NEVER_INLINED = "attributes {inlining_policy = #util.inline.never}"


_INSTRUCTIONS = {"+": "addi", "*": "muli", "//": "floordivsi", "min": "minsi", "max": "maxsi"}
_INVALID_ARGUMENT = 3


class Function:
    """Its lines may use `%device`, `%anywhere` (any queue of it) and `%now` (a null fence).

    Whoever makes it must define `sizes`, one index for each dimension, as arguments or by `start`.
    `load` gives the size of any other dimension, when it is first needed.
    """

    def __init__(
        self, dims: Sequence[Dim] = (), load: Callable[[Function, Dim], str] | None = None
    ) -> None:
        self._load = load
        self.sizes = [f"%size{number}" for number in range(len(dims))]
        self._lengths: dict[int, str] = dict(zip(dims, self.sizes, strict=True))
        self._constants: dict[str, str] = {}
        self._start: list[str] = []
        self._lines: list[str] = []
        self._values = 0

    def index(self, number: int) -> str:
        """A number or an open length."""
        if not isinstance(number, Open):
            return self.constant(number, "index")
        if number not in self._lengths and isinstance(number, Dim) and self._load:
            self._lengths[number] = self._load(self, number)
        if number not in self._lengths:
            operation, left, right = operation_of(number) or ("", 0, 0)
            op = f"arith.{_INSTRUCTIONS[operation]} {self.index(left)}, {self.index(right)} : index"
            self._lengths[number] = self.start(op)
        return self._lengths[number]

    def start(self, op: str, name: str = "") -> str:
        """Adds an op ahead of all the lines, and names its result."""
        name = name or f"%early{len(self._start)}"
        self._start.append(f"{name} = {op}")
        return name

    def require(self, condition: Condition | bool, complaint: str) -> None:
        """Fails the call unless it holds."""
        if isinstance(condition, Condition):
            test = "eq" if condition.is_equality else "sge"
            self.check(test, self.index(condition.length), self.index(0), complaint)

    def check(self, test: str, left: str, right: str, complaint: str) -> None:
        """Fails the call with the complaint unless a comparison of two indices holds."""
        holds = self.value(f"arith.cmpi {test}, {left}, {right} : index")
        codes = ", ".join(self.constant(code, "i32") for code in (0, _INVALID_ARGUMENT))
        status = self.value(f"arith.select {holds}, {codes} : i32")
        self.add(f'util.status.check_ok {status}, "{complaint}"')

    def indices(self, numbers: Iterable[int]) -> str:
        return ", ".join(map(self.index, numbers))

    def constant(self, number: int, kind: str) -> str:
        name = f"%c{number}_{kind}"
        self._constants[name] = f"{name} = arith.constant {number} : {kind}"
        return name

    def value(self, op: str) -> str:
        return self.values(op, 1)[0]

    def values(self, op: str, count: int) -> list[str]:
        """Adds an op, and names its results."""
        self._values += 1
        self._lines.append(f"%v{self._values}:{count} = {op}")
        return [f"%v{self._values}#{position}" for position in range(count)]

    def add(self, *lines: str) -> None:
        self._lines += lines

    def fence(self) -> str:
        return self.value(
            'hal.fence.create device(%device : !hal.device) flags("None") : !hal.fence'
        )

    def wait(self, fence: str) -> None:
        forever = self.constant(-1, "i32")
        status = self.value(
            f'hal.fence.await until([{fence}]) timeout_millis({forever}) flags("None") : i32'
        )
        self.add(f'util.status.check_ok {status}, "the device failed"')

    @property
    def size_arguments(self) -> list[str]:
        return [f"{size}: index" for size in self.sizes]

    def text(self, header: str) -> str:
        common = [
            f"%device = util.global.load immutable {DEVICE} : !hal.device",
            "%anywhere = arith.constant -1 : i64",
            "%now = util.null : !hal.fence",
        ]
        return "\n".join(
            [f"{header} {{", *common, *self._constants.values(), *self._start, *self._lines, "}"]
        )

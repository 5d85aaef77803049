"""Writing a function of the `hal` dialect as text."""

from __future__ import annotations

from collections.abc import Iterable

DEVICE = "@__device_0"
"""The global in which IREE keeps the module's device."""

QUEUE = "<%device : !hal.device> affinity(%anywhere)"
"""How every op on the device's queue begins."""

ON_DEVICE = '"DeviceVisible|DeviceLocal"'
USAGE = "Transfer|DispatchStorage"
NEVER_INLINED = "attributes {inlining_policy = #util.inline.never}"


class Function:
    """Its lines may use `%device`, `%anywhere` (any queue of it) and `%now` (a null fence)."""

    def __init__(self) -> None:
        self._constants: dict[str, str] = {}
        self._lines: list[str] = []
        self._values = 0

    def index(self, number: int) -> str:
        return self.constant(number, "index")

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

    def text(self, header: str) -> str:
        common = [
            f"%device = util.global.load immutable {DEVICE} : !hal.device",
            "%anywhere = arith.constant -1 : i64",
            "%now = util.null : !hal.fence",
        ]
        return "\n".join([f"{header} {{", *common, *self._constants.values(), *self._lines, "}"])

"""What the compiler needs to know about one API."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, Literal, TypeAlias

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.runtime.plan import Plan
from dotfuse.runtime.signature import needs_of

if TYPE_CHECKING:
    from iree.compiler import ir

Phase: TypeAlias = Literal["flow", "executable-targets"]
Edit: TypeAlias = "Callable[[ir.Module], None]"


class Backend(ABC):
    """A method imports MLIR only when it is called, since a hit in the cache needs none."""

    driver: ClassVar[str]
    """IREE's name for the API's devices."""
    architectures: ClassVar[tuple[Device, ...]]
    """The devices that `--arch` names, for compiling where they are absent."""
    aliases: ClassVar[Mapping[str, str]] = {}
    """Other spellings of those names, or of lists of them."""
    flags: ClassVar[tuple[str, ...]] = ()
    """For every run of IREE."""
    assembly_suffixes: ClassVar[tuple[str, ...]]
    """The suffixes of the files that IREE dumps for a kernel. The first is the one to read."""
    largest_block: ClassVar[int] = 1 << 62
    """Bytes that every device of the API can allocate at once, memory permitting."""
    shares_files: ClassVar[bool] = False
    """Whether one file can hold code for several of its architectures."""

    def completed(self, device: Device) -> Device:
        """The device with what its description only implies."""
        return replace(device, abilities=frozenset(self.abilities(device)))

    def knows(self, device: Device) -> bool:
        """Whether code for a probed device can be expected to compile."""
        return True

    @abstractmethod
    def abilities(self, device: Device) -> set[Ability]: ...

    @abstractmethod
    def executable_target(self, device: Device) -> str:
        """The device as a `#hal.executable.target` attribute."""

    def edits(self, device: Device) -> dict[Phase, Edit]:
        """What to change in the module when IREE has finished each of these phases."""
        return {}

    def finish(self, variants: Sequence[ir.Operation], device: Device, types: set[DType]) -> Device:
        """Makes any last change to one device's code, and gives what that needs of a device.

        The code is at the end of the phase `executable-targets`. `types` are the program's.
        """
        return needs_of(device, types)

    def check(self, plan: Plan, device: Device) -> None:
        """Refuses a plan that the device could not follow."""
        return

"""The file that keeps the best tiling of each problem on each device."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import platformdirs

from dotfuse.dialects.device import Device
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.files import PathLike, write_atomically
from dotfuse.lowering.kernels.gpu.tiling import Tiling, Tuning

_FORMAT, _VERSION = "dotfuse-tuning", 2
_REQUIRED = {"unit", "m", "n", "k", "groups_m", "groups_n", "groups_k", "stages"}
"""Version 1 has only these. The other fields of a tiling then have their defaults."""
_LARGEST_SIZE = 1024

_Devices = dict[str, dict[str, dict[str, Any]]]


def default_record() -> Path:
    named = os.environ.get("DOTFUSE_TUNING")
    return Path(named) if named else platformdirs.user_data_path("dotfuse") / "tuning.json"


def read_tuning(device: Device, path: PathLike | None = None) -> Tuning:
    """A device's tilings. Only the default record may be absent."""
    if path is None and not default_record().exists():
        return {}
    return _read(Path(path or default_record())).get(_name_of(device), {})


def add_tilings(path: Path, device: Device, tilings: Mapping[str, Tiling]) -> None:
    """Keeps all that the file holds for other problems and devices."""
    devices = _read(path) if path.exists() else {}
    devices.setdefault(_name_of(device), {}).update({k: asdict(t) for k, t in tilings.items()})
    record = {"format": _FORMAT, "version": _VERSION, "devices": devices}
    write_atomically(path, json.dumps(record, indent=1, sort_keys=True) + "\n")


def _name_of(device: Device) -> str:
    """The other ways to multiply f32 have other main loops, and so other tilings."""
    way = "" if device.f32_products == "split" else f", {device.f32_products}"
    return f"{device.api} {device.name}{way}"


def _read(path: Path) -> _Devices:
    try:
        record = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read the tuning record {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"it is not JSON ({error})") from error
    match record:
        case {"format": "dotfuse-tuning", "version": int(version)} if version > _VERSION:
            raise InputError(f"{path} has format version {version}; upgrade dotfuse to read it")
        case {"format": "dotfuse-tuning", "version": 1 | 2, "devices": dict(devices)}:
            for name, tilings in devices.items():
                if not isinstance(tilings, dict) or not all(map(_is_tiling, tilings.values())):
                    raise _damaged(path, f"a tiling for {name!r} is malformed")
            return devices
    raise _damaged(path, "it is another kind of file")


def _is_tiling(entry: object) -> bool:
    known = {field.name for field in fields(Tiling)}
    if not isinstance(entry, dict) or not _REQUIRED <= entry.keys() <= known:
        return False
    sizes = [value for name, value in entry.items() if name != "unit"]
    return isinstance(entry["unit"], str) and all(
        isinstance(size, int) and 0 < size <= _LARGEST_SIZE for size in sizes
    )


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(
        f"cannot use the tuning record {path}: {cause}; remove it and run `dotfuse tune` again"
    )

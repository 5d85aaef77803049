"""`dotfuse devices`."""

import json
import platform
from argparse import Namespace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import dotfuse
from dotfuse.dialects.device import APIS, Device
from dotfuse.dialects.errors import DeviceError, InputError
from dotfuse.dialects.files import write_atomically
from dotfuse.runtime import devices
from dotfuse.runtime.found import Kind
from dotfuse.runtime.records import to_json
from dotfuse.tools.cli import FAILED_VERIFICATION
from dotfuse.tools.cli.console import Console, table

_REPORT = Path("dotfuse-check.json")
_PACKAGES = ("iree-base-compiler", "iree-base-runtime", "numpy")


def run(options: Namespace, console: Console) -> int:
    present, absent = devices.probe(options.target), {}
    for api in [options.target] if options.target else APIS:
        try:
            devices.best(api)
        except DeviceError as error:
            if options.target and options.check:
                raise
            absent[api] = str(error)
        else:
            if reasons := devices.driver_of(api).passed_over():
                absent[api] = "\n".join(reasons)
    if options.check:
        hardware = [x for x in present if devices.locate(x).kind is not Kind.SOFTWARE]
        return _check(hardware or present, absent, options.output or _REPORT, console)
    if options.output:
        raise InputError("--output is for the report of --check; add that, or use --json")
    rows = [("target", "device", "arch", "matrix cores")]
    for device in present:
        operands = ", ".join({str(shape.operand): None for shape in device.matrix_shapes})
        rows.append((device.api, device.name, device.arch or "-", operands or "-"))
    text = "\n".join([table(rows), *([""] if absent else []), *absent.values()])
    console.result(text, {"devices": list(map(to_json, present)), "absent": absent})
    return 0


def _check(present: list[Device], absent: dict[str, str], path: Path, console: Console) -> int:
    """The report is written before each check, so that it names one on which a driver crashes."""
    from dotfuse.tools.checks import CHECKS, run_check

    versions = {"dotfuse": dotfuse.__version__, "python": platform.python_version()}
    report: dict[str, Any] = {
        "system": platform.platform(),
        "versions": versions | {package: version(package) for package in _PACKAGES},
        "devices": list(map(to_json, present)),
        "absent": absent,
    }

    def write(**more: str) -> None:
        write_atomically(path, json.dumps(report | more, indent=2) + "\n")

    parts, faults = [], 0
    for device, described in zip(present, report["devices"], strict=True):
        described["driver"] = devices.locate(device).driver
        title, described["checks"] = f"{device.api}: {device.name}", []
        rows, notes = [("check", "result", "error", "microseconds")], []
        for name in CHECKS:
            console.phase(f"{title}: {name}")
            write(unfinished=f"{title}: {name}")
            outcome = run_check(name, device)
            described["checks"].append(to_json(outcome))
            error = "-" if outcome.error is None else f"{outcome.error:.1e}"
            time = "-" if outcome.seconds is None else f"{outcome.seconds * 1e6:,.1f}"
            rows.append((name, outcome.result, error, time))
            notes += [f"{name}: {line}" for line in outcome.message.splitlines()[:1]]
            faults += outcome.is_fault
        parts.append("\n".join([title, table(rows, right=(2, 3)), *notes]))
    write()
    verdict = f"{faults} of the checks found a fault" if faults else "No check found a fault"
    console.result("\n\n".join([*parts, f"{verdict}. The report is in {path}"]), report)
    return FAILED_VERIFICATION if faults else 0

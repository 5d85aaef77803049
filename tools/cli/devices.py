"""`dotfuse devices`."""

from argparse import Namespace

from dotfuse.dialects.device import APIS
from dotfuse.dialects.errors import DeviceError
from dotfuse.runtime import devices
from dotfuse.runtime.records import to_json
from dotfuse.tools.cli.console import Console, table


def run(options: Namespace, console: Console) -> None:
    present, absent = devices.probe(), {}
    for api in APIS:
        try:
            devices.best(api)
        except DeviceError as error:
            absent[api] = str(error)
        else:
            if reasons := devices.driver_of(api).passed_over():
                absent[api] = "\n".join(reasons)
    rows = [("target", "device", "arch", "matrix cores")]
    for device in present:
        operands = ", ".join({str(shape.operand): None for shape in device.matrix_shapes})
        rows.append((device.api, device.name, device.arch or "-", operands or "-"))
    text = "\n".join([table(rows), *([""] if absent else []), *absent.values()])
    console.result(text, {"devices": list(map(to_json, present)), "absent": absent})

"""Compiles, loads and calls some of the device checks, in a process that a test has prepared."""

import argparse

import dotfuse as df
from dotfuse.runtime import devices
from dotfuse.tools.checks import CHECKS

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CHECKS))
    parser.add_argument("--arch")
    options, device = parser.parse_args(), devices.best("vulkan")
    for name in options.names:
        if "f64" in name and (options.arch or df.DType.F64 not in device.types):
            continue
        print(f"check: {name}", flush=True)
        program, portable = CHECKS[name].make(), CHECKS[name].portable
        executable = df.compile(program, "vulkan", arch=options.arch, portable=portable)
        executable.run(df.generate_inputs(program))
    print(f"finished on {device.name}", flush=True)

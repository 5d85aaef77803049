"""Comparing one open build with the same program pinned to each of several sizes."""

import dotfuse as df
from tests.support import assert_close


def assert_right_at(program, target, samples, *, tolerance=None, **options):
    """`samples` are dicts of sizes. The program may be text. Gives the executable."""
    program = df.parse_text(program) if isinstance(program, str) else program
    executable = df.compile(program, target, **options)
    for sizes in samples:
        pinned = program.with_dims(sizes)
        inputs = df.generate_inputs(pinned)
        results = zip(executable.run(inputs), pinned.eval(inputs), strict=True)
        for name, (got, want) in zip(program.get_output_names(), results, strict=True):
            assert_close(got, want, tolerance, f"{name} at {sizes}")
    return executable

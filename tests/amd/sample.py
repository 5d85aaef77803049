"""A short program, run on each ROCm card that is present: `python -m tests.amd.sample`."""

import dotfuse as df
from dotfuse.runtime import devices
from tests.support import Cases


def sample():
    """Matrix instructions, LDS and barriers, sums across lanes, and division."""
    cases = Cases()
    build, x = cases.build, cases.random("f32", 3, 200)
    for name, dtype in (("dot", "f16"), ("quant_dot", "i8")):
        cases.add(name, build(name, cases.random(dtype, 70, 128), cases.random(dtype, 128, 64)))
    heads = (cases.random("f16", 2, 32, 32) for _ in "qkv")
    cases.add("attention", build("attention", *heads, scale=0.2))
    cases.add("softmax", build("softmax", x, axis=1))
    cases.add("erf", build("erf", build.convert(x, df.DType.BF16)))
    for dtype in ("i64", "f64"):
        a, b = cases.random(dtype, 50), build("abs", cases.random(dtype, 50))
        cases.add(f"div {dtype}", build("div", a, build.elementwise("add", b, 1)))
    return cases


if __name__ == "__main__":
    for device in devices.probe("rocm"):
        sample().check("rocm", arch=device.arch)
        print(device.arch)

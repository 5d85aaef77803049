"""The converters, by family. Each decomposes ONNX operators into those of the IR."""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

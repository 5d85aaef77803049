"""The place from which scripts import onnxruntime's errors."""

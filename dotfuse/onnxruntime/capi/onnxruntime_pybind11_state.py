"""onnxruntime's errors, each as the class that dotfuse raises in its place."""

from dotfuse.dialects.errors import DeviceError, DotfuseError, InputError, UnsupportedError

Fail = RuntimeException = DotfuseError
InvalidArgument = InvalidGraph = InvalidProtobuf = NoSuchFile = NoModel = InputError
NotImplemented = UnsupportedError
EngineError = EPFail = DeviceError

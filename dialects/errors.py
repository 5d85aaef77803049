"""The errors that dotfuse raises on purpose. Each message says what, why and what to do next."""


class DotfuseError(Exception):
    """The base class of the errors that dotfuse raises. Its message is written for the user."""


class InputError(DotfuseError, ValueError):
    """A model, program, input or option is not valid. The command line exits with 2."""


class ShapeError(InputError):
    """An operator does not accept the shapes or attributes that it was given."""


class UnsupportedError(InputError):
    """The model is valid, but dotfuse or the chosen device cannot compute it."""


class CompilerError(DotfuseError):
    """A pass or IREE failed on a valid program. The command line exits with 3."""


class DeviceError(DotfuseError):
    """A device is missing, or failed. The command line exits with 3."""


def explain_missing(needer: str, error: ModuleNotFoundError) -> str:
    return (
        f"{needer} needs {error.name}, which is not installed. dotfuse-runtime only runs compiled "
        "files; for anything else, install dotfuse with its dependencies"
    )

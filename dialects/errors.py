"""The errors that dotfuse raises on purpose. Each message says what, why and what to do next."""


class DotfuseError(Exception):
    """A failure whose message is written for the user."""


class InputError(DotfuseError, ValueError):
    """A bad model, program, input or option. The command line exits with 2."""


class ShapeError(InputError):
    """An operator does not accept the shapes or attributes that it was given."""


class UnsupportedError(InputError):
    """A valid model that dotfuse, or the chosen device, cannot compute."""


class CompilerError(DotfuseError):
    """A pass or IREE failed on a valid program. The command line exits with 3."""


class DeviceError(DotfuseError):
    """A device is missing, or failed. The command line exits with 3."""


def explain_missing(needer: str, error: ModuleNotFoundError) -> str:
    return (
        f"{needer} needs {error.name}, which is not installed. dotfuse-runtime only runs compiled "
        "files; for anything else, install dotfuse with its dependencies"
    )

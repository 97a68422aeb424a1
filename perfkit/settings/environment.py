"""The PERFKIT variable: off, on, a file's path, or a JSON block. Imports nothing heavy."""

import os

VARIABLE = "PERFKIT"
ON_WORDS = ("1", "true", "on", "yes")
OFF_WORDS = ("0", "false", "off", "no")
#: The default of `hang_after_s`, which is needed before any settings are read.
USUAL_HANG_AFTER_S = 300.0


def environment_value() -> str:
    return os.environ.get(VARIABLE, "").strip()


def forbidden_by_environment() -> bool:
    """Whether PERFKIT says off, which overrules every other source."""
    return environment_value().lower() in OFF_WORDS


def requested_by_environment() -> bool:
    """Whether PERFKIT is set to anything but off. The settings that it names are not read."""
    return bool(environment_value()) and not forbidden_by_environment()

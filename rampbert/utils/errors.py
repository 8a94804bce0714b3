"""The exceptions that the command line turns into an exit status."""

import re
from importlib.util import find_spec

# C0 and C1 controls, line separators and bidirectional overrides. Joiners are part of many scripts, and stay.
_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Keep user text from acting as a terminal command or as a new log line."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


class UserError(ValueError):
    """Invalid input. The command line prints it as one line, and exits with status 2."""

    def __str__(self) -> str:
        return escape_control_characters(super().__str__())


class OutOfMemoryError(UserError):
    """The device or the host could not allocate a tensor."""


class Diverged(RuntimeError):
    """The loss has diverged. The command line prints it, and exits with status 3."""


class StudyFailed(RuntimeError):
    """Some runs of a study failed. The command line prints the results and this, and exits with status 1."""


def require_package(package: str, feature: str) -> None:
    if find_spec(package) is None:
        raise UserError(f"{feature} needs the {package} package: pip install {package}")

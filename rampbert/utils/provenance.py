"""Which code and which command started a run."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

VERSION = "0.2.0"


def get_provenance() -> dict[str, Any]:
    """The package version, the checkout's commit (None for an installed package), and the command line."""
    root, commit = Path(__file__).parents[2], None
    if (root / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            commit = subprocess.check_output(command, cwd=root, text=True, stderr=subprocess.DEVNULL).strip()
    return {"version": VERSION, "git_commit": commit, "command_line": sys.orig_argv}

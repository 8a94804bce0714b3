"""Messages for the user. They go to standard error, which leaves standard output for results."""

import logging
import os
import sys
from contextlib import suppress

from rampbert.utils.errors import escape_control_characters

# torchao 0.18 triggers this deprecation message on import, and transformers imports torchao whenever it is installed.
logging.getLogger("torch.utils._pytree").addFilter(lambda record: "on Enum subclasses" not in str(record.msg))


def is_rank_zero() -> bool:
    return os.environ.get("RANK", "0") == "0"


def log_info(message: str) -> None:
    """Print one line above any progress bar, on rank 0 only."""
    from tqdm import tqdm

    if is_rank_zero():
        with suppress(OSError):  # a closed pipe must not stop a run or a save
            tqdm.write(escape_control_characters(message), file=sys.stderr)

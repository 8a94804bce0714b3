"""Write the tables of keys into docs/config.md: `make docs`."""

import json
import sys
from dataclasses import fields
from pathlib import Path
from typing import Literal, get_args, get_origin

from rampbert.config.schema import SECTIONS

MARKER = "<!-- `make docs` writes what follows from rampbert/config/schema.py -->\n"


def update_config_tables(page: str) -> str:
    """Return `page` with everything after MARKER replaced by one table per config section."""
    lines = []
    for name, section in SECTIONS.items():
        lines += ["", f"## `{name}`", "", "| key | default | meaning |", "|---|---|---|"]
        for field in fields(section):
            default = json.dumps(getattr(section(), field.name)).strip('"')
            doc = field.metadata["doc"]
            if get_origin(field.type) is Literal:
                doc += " One of " + ", ".join(f"`{choice}`" for choice in get_args(field.type)) + "."
            if field.metadata["allow_auto"]:
                doc += " `auto`: [derived](training.md#derived-defaults)."
            if (limit := field.metadata["bounds"].get("at_most", 1)) > 1:
                doc += f" At most {limit:,}."
            lines.append(f"| `{field.name}`{' †' * field.metadata['mutable_on_resume']} | `{default}` | {doc} |")
    return page.partition(MARKER)[0] + MARKER + "\n".join(lines) + "\n"


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(update_config_tables(path.read_text(encoding="utf-8")), encoding="utf-8")

"""Overrides for a command that is printed, or passed on to Hydra."""

import re
import shlex
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString


def path_override(key: str, path: Path | str) -> str:
    """`key=path`, which Hydra reads back as that very path, whatever characters it has."""
    text = str(path)
    if re.fullmatch(r"[\w./:@+-]+", text, re.ASCII):
        return f"{key}={text}"
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return f"{key}={QuotedString(text, Quote.double).with_quotes()}"


def shell_override(key: str, path: Path | str) -> str:
    """`path_override` as it is typed in a shell."""
    return shlex.quote(path_override(key, path))

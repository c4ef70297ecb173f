"""Reading a config file as text, in any Unicode encoding and with any line ending."""

import json
from pathlib import Path

from launcher.errors import refusal

MAX_CONFIG_BYTES = 1 << 20


def encoding_of(head: bytes) -> str:
    """The codec for a file that starts with `head`: UTF-8, UTF-16 or UTF-32. It also strips the byte order mark."""
    return json.detect_encoding(head)


def read_config_text(path: Path) -> str:
    """A config file's text, with plain newlines."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise refusal(f"{path} cannot be read", f"{error.strerror}.", "Give the path of a YAML file.") from None
    if len(raw) > MAX_CONFIG_BYTES:
        raise refusal(f"{path} is too large", "A config file may hold 1 MiB.", "Check that this is the right file.")
    try:
        text = raw.decode(encoding_of(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise refusal(f"{path}, line {line}", "It is neither UTF-8 nor UTF-16.", "Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")

"""Reading text files as people save them: with a BOM, CRLF or in UTF-16."""

import codecs
from pathlib import Path

from launcher.errors import refusal

MAX_CONFIG_BYTES = 1 << 20

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def encoding_of(head: bytes) -> str:
    """The codec for a file that starts with `head`. It also strips the byte order mark."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero half of its ASCII characters.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 8 and min(even, odd) <= max(even, odd) // 8:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"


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
        text = raw.decode(encoding_of(raw[:1024]))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise refusal(f"{path}, line {line}", "It is neither UTF-8 nor UTF-16.", "Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")

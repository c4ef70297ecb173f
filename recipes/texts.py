"""Reading text as a stream of lines, and of pieces that suit a tokenizer."""

import gzip
import io
import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from launcher import refusal

MAX_LINE = 128 << 20
PIECE = 1 << 16
_SAVE_AS_TEXT = "Save it as text, CSV or JSON in UTF-8, or as Parquet."


def manual() -> Iterator[Iterable[str]]:
    """The language reference that ships with Python, one document per topic."""
    from pydoc_data.topics import topics

    # Topics quote each other, which would put training text into the validation set.
    seen: set[str] = set()
    for _, text in sorted(topics.items()):
        paragraphs = [paragraph for paragraph in text.split("\n\n") if paragraph not in seen]
        seen.update(paragraphs)
        yield pieces(f"{paragraph}\n" for paragraph in paragraphs)


def all_lines(path: Path) -> Iterator[str]:
    """With plain newlines, and unpacked if the file's name ends in .gz."""
    number = 0
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as raw:
            file = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]))
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                if "\0" in line:
                    raise refusal(f"{path}, line {number}", "It has a NUL character.", _SAVE_AS_TEXT)
                if len(line) > MAX_LINE:
                    why = f"A line may hold {MAX_LINE:,} characters."
                    raise refusal(f"{path}, line {number}", why, "Break it into shorter lines.")
                yield line.lstrip("\ufeff")  # Files joined with cat have a byte order mark in the middle.
    except UnicodeDecodeError as error:
        number += 1 + error.object.count(b"\n", 0, error.start)  # The decoder reads ahead.
        raise refusal(f"{path}, line {number}", "It is not text in UTF-8 or UTF-16.", _SAVE_AS_TEXT) from None
    except (OSError, EOFError, zlib.error) as error:
        why = f"{getattr(error, 'strerror', None) or error}."
        raise refusal(f"{path} cannot be read", why, "Check the file and its permissions.") from None


def filled_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, numbered, each ending in a plain newline."""
    for number, line in enumerate(all_lines(path), 1):
        if line and not line.isspace():
            yield number, line if line[-1] == "\n" else line + "\n"


def pieces(lines: Iterable[str]) -> Iterator[str]:
    """`lines` joined into pieces that suit a tokenizer: few calls, and none on a huge string."""
    held: list[str] = []
    size = 0
    for line in lines:
        held.append(line)
        size += len(line)
        if size >= PIECE:
            text = "".join(held)
            yield from (text[start : start + 2 * PIECE] for start in range(0, size, 2 * PIECE))
            held, size = [], 0
    if held:
        yield "".join(held)

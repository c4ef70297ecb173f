"""Reading text and JSON Lines files as a stream of documents."""

import codecs
import io
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from launcher.config.text import encoding_of
from launcher.errors import refusal

TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
MAX_LINE = 128 << 20
PIECE = 1 << 16

# A decoder reads ahead, so its error would not give the line number. Bad bytes become NUL, which no text file holds.
_BAD_BYTES_TO_NUL = "amp-launcher.nul"
codecs.register_error(_BAD_BYTES_TO_NUL, lambda error: ("\0", error.end))


def find_files(data: str) -> list[Path]:
    """The file `data`, or the text and JSON Lines files under that folder, by name."""
    root = Path(data).expanduser()
    if root.is_file():
        return [root]
    suffixes = TEXT_SUFFIXES + JSON_LINES_SUFFIXES
    files = [
        path
        for path in sorted(root.rglob("*"))
        if path.suffix.lower() in suffixes
        and not any(part.startswith(".") for part in path.relative_to(root).parts)
        and path.is_file()
    ]
    if not files:
        why = f"No file in it ends in {', '.join(suffixes)}." if root.is_dir() else "There is no such file or folder."
        raise refusal(f"recipe.data={data}", why, "Give a text or JSON Lines file, or a folder of them.")
    return files


def documents(files: Iterable[Path], text_field: str) -> Iterator[Iterable[str]]:
    """Each text file and each JSON line as one document, in pieces of bounded size."""
    for path in files:
        if path.suffix.lower() in (*JSON_LINES_SUFFIXES, ".json"):
            for number, line in _lines(path):
                if text := _text_of(line, text_field, f"{path}, line {number}"):
                    yield _pieces([text])
        else:
            yield _pieces(line for _, line in _lines(path))


def manual() -> Iterator[Iterable[str]]:
    """The language reference that ships with Python, one document per topic."""
    from pydoc_data.topics import topics

    # Topics quote each other, which would put training text into the validation set.
    seen: set[str] = set()
    for _, text in sorted(topics.items()):
        paragraphs = [paragraph for paragraph in text.split("\n\n") if paragraph not in seen]
        seen.update(paragraphs)
        yield _pieces(f"{paragraph}\n" for paragraph in paragraphs)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, numbered, each ending in a plain newline."""
    try:
        with path.open("rb") as raw:
            encoding = encoding_of(raw.read(4))
            raw.seek(0)
            with io.TextIOWrapper(raw, encoding, errors=_BAD_BYTES_TO_NUL) as file:
                for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                    if "\0" in line:
                        why = "It has a NUL character, or is not text in UTF-8 or UTF-16."
                        fix = "Save the file as UTF-8, uncompressed and without NUL characters."
                        raise refusal(f"{path}, line {number}", why, fix)
                    if len(line) > MAX_LINE:
                        why = f"A line may hold {MAX_LINE:,} characters."
                        raise refusal(f"{path}, line {number}", why, "Break it into shorter lines.")
                    # Files joined with cat have a byte order mark in the middle.
                    line = line.lstrip("\ufeff")
                    if line and not line.isspace():
                        yield number, line if line[-1] == "\n" else line + "\n"
    except OSError as error:
        raise refusal(f"{path} cannot be read", f"{error.strerror}.", "Check the file's permissions.") from None


def _text_of(line: str, text_field: str, where: str) -> str:
    fix = f'Write one object per line, such as {{"{text_field}": "..."}}.'
    if line.lstrip().startswith("["):
        fix += " If the file is one JSON array, convert it with: jq -c '.[]' FILE"
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise refusal(where, f"It is not JSON: {error.msg} (column {error.pos + 1}).", fix) from None
    except (RecursionError, ValueError):
        raise refusal(where, "It is nested too deeply, or holds too long a number.", fix) from None
    if not isinstance(record, dict):
        raise refusal(where, "It is not a JSON object.", fix)
    if text_field not in record:
        why = f"It has no field {text_field!r}; its fields are {list(record)[:10]}."
        raise refusal(where, why, "Add the field, or name another with recipe.text_field.")
    text = record[text_field]
    if not isinstance(text, str):
        raise refusal(where, f"Its field {text_field!r} is not a string.", fix)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        why = f"It holds {text[error.start]!a}, half of a surrogate pair."
        raise refusal(where, why, "Remove that escape, or complete the pair.") from None
    return text


def _pieces(lines: Iterable[str]) -> Iterator[str]:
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

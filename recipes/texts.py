"""Reading text and JSON Lines files as a stream of documents."""

import codecs
import io
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher import refusal

TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
MAX_LINE = 128 << 20
PIECE = 1 << 16

# A decoder reads ahead, so its error would not give the line number. Bad bytes become NUL, which no text file holds.
_BAD_BYTES_TO_NUL = "amp-launcher.nul"
codecs.register_error(_BAD_BYTES_TO_NUL, lambda error: ("\0", error.end))


def find_files(data: str, key: str = "data") -> list[Path]:
    """The file `data`, or the text and JSON Lines files under that folder, by name. `recipe.KEY` has named it."""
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
        raise refusal(f"recipe.{key}={data}", why, "Give a text or JSON Lines file, or a folder of them.")
    return files


def documents(files: Iterable[Path], text_field: str) -> Iterator[Iterable[str]]:
    """Each text file and each JSON line as one document, in pieces of bounded size."""
    for path in files:
        if is_json_lines(path):
            for record in _records(path, {"text_field": text_field}):
                if text := record.text("text_field"):
                    yield _pieces([text])
        else:
            yield _pieces(line for _, line in _lines(path))


def text_pairs(
    files: Iterable[Path], input_field: str, target_field: str, needs_target: bool
) -> Iterator[tuple[str, str | None]]:
    """The input and the target of each JSON line. Without `needs_target`, a missing or null target is None."""
    for path in files:
        for record in _records(path, {"input_field": input_field, "target_field": target_field}):
            has_target = needs_target or record.values.get(target_field) is not None
            yield record.text("input_field"), record.text("target_field") if has_target else None


def is_json_lines(path: Path) -> bool:
    return path.suffix.lower() in (*JSON_LINES_SUFFIXES, ".json")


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
            encoding = json.detect_encoding(raw.read(4))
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


@dataclass(frozen=True)
class _Record:
    """The object on one line. `fields` has the names of the fields to read, by the recipe's argument for each."""

    values: dict[str, Any]
    fields: dict[str, str]
    where: str

    def text(self, argument: str) -> str:
        field = self.fields[argument]
        if field not in self.values:
            why = f"It has no field {field!r}; its fields are {list(self.values)[:10]}."
            fix = f"Add the field, or name another with recipe.{argument}."
            if argument == "text_field" and len(self.values) > 1:
                fix += " For pairs, recipe=finetune takes recipe.input_field and recipe.target_field."
            raise refusal(self.where, why, fix)
        text = self.values[field]
        if not isinstance(text, str):
            raise refusal(self.where, f"Its field {field!r} is not a string.", _how_to_write(self.fields))
        try:
            text.encode()
        except UnicodeEncodeError as error:
            why = f"It holds {text[error.start]!a}, half of a surrogate pair."
            raise refusal(self.where, why, "Remove that escape, or complete the pair.") from None
        return text


def _records(path: Path, fields: dict[str, str]) -> Iterator[_Record]:
    how_to_write = _how_to_write(fields)
    for number, line in _lines(path):
        where, fix = f"{path}, line {number}", how_to_write
        if line.lstrip().startswith("["):
            fix += " If the file is one JSON array, convert it with: jq -c '.[]' FILE"
        try:
            values = json.loads(line)
        except json.JSONDecodeError as error:
            raise refusal(where, f"It is not JSON: {error.msg} (column {error.pos + 1}).", fix) from None
        except (RecursionError, ValueError):
            raise refusal(where, "It is nested too deeply, or holds too long a number.", fix) from None
        if not isinstance(values, dict):
            raise refusal(where, "It is not a JSON object.", fix)
        yield _Record(values, fields, where)


def _how_to_write(fields: dict[str, str]) -> str:
    example = json.dumps(dict.fromkeys(fields.values(), "..."), ensure_ascii=False)
    return f"Write one object per line, such as {example}."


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

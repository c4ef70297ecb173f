"""The rows of a table. Parquet and Arrow need pyarrow; CSV, TSV and JSON need no extra."""

import csv
import itertools
import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher import refusal
from launcher.recipes.arguments import require_package
from launcher.recipes.texts import MAX_LINE, all_lines, filled_lines

JSON_LINES = (".jsonl", ".ndjson")
_SEPARATED, _BINARY = (".csv", ".tsv"), (".parquet", ".arrow")
SUFFIXES = (*JSON_LINES, ".json", *_SEPARATED, *_BINARY)
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # for a table of one column, where a comma belongs to the text
_MAX_TITLE_LINES = 20


@dataclass(frozen=True)
class Row:
    """`values` are by column. A column's name may have any letter case, and spaces around it."""

    values: dict[str, Any]
    where: str

    def column(self, name: str) -> str | None:
        if name in self.values:
            return name
        found = [column for column in self.values if _plain(column) == _plain(name)]
        if len(found) > 1:
            raise refusal(
                self.where, f"Both {found[0]!r} and {found[1]!r} could be the column {name!r}.", "Rename one."
            )
        return found[0] if found else None

    def get(self, name: str) -> Any:
        column = self.column(name)
        return None if column is None else self.values[column]

    def require(self, name: str, argument: str) -> Any:
        """The value in the column that `recipe.ARGUMENT` has named."""
        if (column := self.column(name)) is None:
            fix = f"Add the column, or name another with recipe.{argument}."
            if argument == "text_field" and len(self.values) > 1:
                fix += " For pairs, recipe=finetune takes recipe.input_field and recipe.target_field."
            raise refusal(self.where, f"It has no column {name!r}; its fields are {list(self.values)[:10]}.", fix)
        return self.values[column]

    def text(self, name: str, argument: str) -> str:
        text = self.require(name, argument)
        if not isinstance(text, str):
            raise refusal(self.where, f"Its column {name!r} is not a string.", f"Put a text in place of {text!r:.40}.")
        return self.checked(text)

    def checked(self, text: str) -> str:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            why = f"It holds {text[error.start]!a}, half of a surrogate pair."
            raise refusal(self.where, why, "Remove that escape, or complete the pair.") from None
        return text


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    """The rows that are not empty. Only the `wanted` columns are sure to have their values."""
    if suffix_of(path) not in _SEPARATED + _BINARY:
        return _json_rows(path, wanted)
    return (_separated_rows if suffix_of(path) in _SEPARATED else _binary_rows)(path, set(map(_plain, wanted)))


def _plain(column: str) -> str:
    return column.strip().casefold()


def _json_rows(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    example = json.dumps(dict.fromkeys(itertools.islice(wanted, 2), "..."))
    fix = f"Write one object per line, such as {example}, or one JSON array of them."

    def parse(text: str, line: int) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            why = f"It is not JSON: {error.msg} (column {error.colno})."
            raise refusal(f"{path}, line {line + error.lineno - 1}", why, fix) from None
        except (RecursionError, ValueError):
            raise refusal(f"{path}, line {line}", "It is nested too deeply, or holds too long a number.", fix) from None

    items: Iterator[tuple[str, Any]]
    if next(filled_lines(path), (0, ""))[1].lstrip().startswith("["):
        items = ((f"item {number}", each) for number, each in enumerate(parse("".join(all_lines(path)), 1), 1))
    else:
        items = ((f"line {number}", parse(line[:-1], number)) for number, line in filled_lines(path))
    for place, values in items:
        if not isinstance(values, dict):
            raise refusal(f"{path}, {place}", "It is not a JSON object.", fix)
        if any(value is not None for value in values.values()):
            yield Row(values, f"{path}, {place}")


def _binary_rows(path: Path, wanted: set[str]) -> Iterator[Row]:
    require_package("pyarrow", f"reading {path}")
    from pyarrow import ArrowException, ipc, memory_map, parquet

    numbers = itertools.count(1)
    try:
        with memory_map(str(path)) as file:
            is_parquet = suffix_of(path) == ".parquet"
            for batch in parquet.ParquetFile(file).iter_batches(1024) if is_parquet else ipc.open_stream(file):
                names = batch.schema.names
                # The other columns may be large, such as images.
                read = [name for name in names if _plain(name) in wanted] or names
                kinds = {name: batch.schema.field(name).type for name in read}
                for stored, number in zip(batch.select(read).to_pylist(), numbers, strict=False):
                    values = {name: _as_written(value, kinds[name]) for name, value in stored.items()}
                    if any(value is not None for value in values.values()):
                        yield Row(dict.fromkeys(names) | values, f"{path}, row {number}")
    except (ArrowException, OSError) as error:
        raise refusal(f"{path} cannot be read", str(error).partition("\n")[0], "Save it again, as Parquet.") from None


def _as_written(value: Any, kind: Any) -> Any:
    """Arrow gives each object in a column the keys of all others, as None. `datasets` stores such objects as JSON."""
    if isinstance(value, str):
        return json.loads(value) if getattr(kind, "extension_name", "") == "arrow.json" else value
    kind = getattr(kind, "storage_type", kind)
    if isinstance(value, dict):
        return {key: _as_written(each, kind.field(key).type) for key, each in value.items() if each is not None}
    return (
        [_as_written(each, getattr(kind, "value_type", None)) for each in value] if isinstance(value, list) else value
    )


def _separated_rows(path: Path, wanted: set[str]) -> Iterator[Row]:
    """Not by pyarrow: at a stray quote, that drops the quote or joins rows, and does not say so."""
    csv.field_size_limit(MAX_LINE)
    header, names, dialect = _find_header(path, wanted)
    if twice := [name for name in names if _plain(name) in wanted and names.count(name) > 1]:
        raise refusal(f"{path}, line {header}", f"It has two columns named {twice[0]!r}.", "Rename one.")
    reader, line = csv.reader(itertools.islice(all_lines(path), header, None), strict=True, **dialect), header + 1
    fix = 'Put a text that has a separator or a quote between quotes, and write each quote in it as "".'
    try:
        for cells in reader:
            where, line = f"{path}, line {line}", header + reader.line_num + 1
            if "".join(cells).strip() and cells != names:  # Files joined with cat repeat their header.
                if len(cells) > len(names) and "".join(cells[len(names) :]).strip():
                    raise refusal(where, f"It has {len(cells)} cells, and the header has {len(names)}.", fix)
                if lacking := [name for name in names[len(cells) :] if name.strip()]:
                    raise refusal(where, f"It has no cell for the column {lacking[0]!r}.", "Add the separator.")
                yield Row(dict(zip(names, cells, strict=False)), where)
    except csv.Error:
        raise refusal(f"{path}, line {line}", "A cell starts with a quote, and does not end with one.", fix) from None


def _find_header(path: Path, wanted: set[str]) -> tuple[int, list[str], dict[str, Any]]:
    """Of the first line with the most wanted columns: its number, its names, and the arguments for `csv.reader`."""
    choices = [
        (number, next(csv.reader([line], delimiter=separator, skipinitialspace=True)), separator, line)
        for number, line in itertools.islice(filled_lines(path), _MAX_TITLE_LINES)
        for separator in _SEPARATORS
    ]
    number, names, separator, line = max(
        choices, key=lambda c: (len(wanted & {*map(_plain, c[1])}), -c[0], len(c[1])), default=(0, [], "", "")
    )
    if len(names) < 2:
        return number, names, {"delimiter": _NO_SEPARATOR}
    return number, names, {"delimiter": separator, "skipinitialspace": f"{separator} " in line}

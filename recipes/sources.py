"""The files of each split in what `recipe.data` names: a file, a folder, or a dataset on the Hugging Face Hub."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from launcher import refusal
from launcher.recipes import tables
from launcher.recipes.arguments import one_of, require_package
from launcher.recipes.tables import Row, suffix_of
from launcher.recipes.texts import filled_lines, pieces

_TEXT, _MARKUP = (".txt", ".text"), (".md", ".rst")
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)\.\w+", re.IGNORECASE)
_MAX_NAMES = 5


@dataclass(frozen=True)
class Source:
    """The files of one split. `recipe.KEY=DATA` has named them. `contents` says which parts of it they are."""

    key: str
    data: str
    split: str
    files: tuple[Path, ...]
    contents: str = ""
    table_suffixes: tuple[str, ...] = tables.SUFFIXES

    @property
    def setting(self) -> str:
        return f"recipe.{self.key}={self.data}"

    def describe(self, amount: str) -> str:
        return f"Using {self.data}{'' if self.split == 'train' else f' for {self.split}'}, {amount}.{self.contents}"

    def identity(self) -> object:
        """Changes when one of the files does."""
        files = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in self.files]
        return files, self.table_suffixes

    def documents(self, text_field: str) -> Iterator[Iterable[str]]:
        """Each text file and each row of a table as one document, in pieces of bounded size."""
        for path in self.files:
            if suffix_of(path) not in self.table_suffixes:
                yield pieces(line for _, line in filled_lines(path))
                continue
            for row in tables.read_rows(path, [text_field]):
                if row.require(text_field, "text_field") is not None and (text := row.text(text_field, "text_field")):
                    yield pieces([text])

    def rows(self, *columns: str) -> Iterator[Row]:
        """A file whose name shows no kind of table is read as JSON."""
        for path in self.files:
            yield from tables.read_rows(path, columns)

    def first_row(self, *columns: str) -> Row | None:
        files = (path for path in self.files if suffix_of(path) in self.table_suffixes)
        return next((row for path in files for row in tables.read_rows(path, columns)), None)


class Sources:
    """The recipe's arguments that name data. With `version` 1, a folder has no splits and only JSON is a table."""

    def __init__(self, data: str | None, validation_tokens: int, version: int = 2, **other_data: str | None) -> None:
        one_of((1, 2), version=version)
        self._data, self._validation_tokens, self._version = {"data": data} | other_data, validation_tokens, version
        self._found: dict[tuple[str, bool], Source | None] = {}

    def find(self, split: str, only_tables: bool = False) -> Source | None:
        if (split, only_tables) not in self._found:
            self._found[split, only_tables] = self._find(split, only_tables)
        return self._found[split, only_tables]

    def others(self, only_tables: bool = False) -> list[Source]:
        """The validation data, and test data that have an argument of their own."""
        splits = ["validation", *(["test"] if self._data.get("test_data") else [])]
        return [source for split in splits if (source := self.find(split, only_tables))]

    def held_out_tokens(self, only_tables: bool = False) -> int:
        return 0 if self.find("validation", only_tables) else self._validation_tokens

    def _find(self, split: str, only_tables: bool) -> Source | None:
        key = f"{split}_data" if self._data.get(f"{split}_data") is not None else "data"
        if (data := self._data[key]) is None or (key, split, self._validation_tokens) == ("data", "validation", 0):
            return None
        root, setting = Path(data).expanduser(), f"recipe.{key}={data}"
        suffixes = tables.SUFFIXES if self._version > 1 else (*tables.JSON_LINES, ".json")
        is_main = key != "data" or split == "train"
        if root.is_file():
            return Source(key, data, split, (root,), "", suffixes) if is_main else None
        if is_dataset := self._version > 1 and _is_dataset(root):
            parts = _parts_of_dataset(data, setting)
            splits = _splits_of_dataset(list(parts), setting)
        else:
            paths = (path for path in sorted(root.rglob("*")) if path.is_file())
            parts = {name: [path] for path in paths if not re.search(r"(^|/)\.", name := str(path.relative_to(root)))}
            splits = _splits_of_files(list(parts), only_tables, self._version)
        if not splits:
            known = ", ".join(tables.SUFFIXES if only_tables else _TEXT + _MARKUP + tables.SUFFIXES)
            why = f"No file in it ends in {known}." if root.is_dir() else "There is no such file or folder."
            raise refusal(setting, why, "Give a text file or a table, a folder of them, or a dataset as OWNER/NAME.")
        names = splits.get(split) or (next(iter(splits.values())) if key != "data" and len(splits) == 1 else [])
        if not names and is_main:
            why = f"It has no {split} split, only {_listed([name for each in splits.values() for name in each])}."
            raise refusal(setting, why, "Name the file that you mean.")
        contents = f" Read{' the split' if is_dataset else ''}: {_listed(names)}."
        used = {*names, *(splits.get("validation", ()) if key == "data" and self._validation_tokens else ())}
        if is_main and (unused := [name for name in parts if name not in used]):
            contents += f" Left out: {_listed(unused)}."
        files = tuple(file for name in names for file in parts[name])
        return Source(key, data, split, files, contents, suffixes) if names else None


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_MAX_NAMES]) + (f" and {len(names) - _MAX_NAMES:,} more" if names[_MAX_NAMES:] else "")


def _split_in(name: str) -> str | None:
    """As in data/train-0001.parquet, valid/a.txt or wiki.test.txt."""
    return next(filter(None, map(_SPLIT_WORDS.get, re.findall("[a-z]+", name.lower()))), None)


def _splits_of_files(names: list[str], only_tables: bool, version: int) -> dict[str, list[str]]:
    def ending_in(*suffixes: str) -> list[str]:
        return [name for name in names if suffix_of(Path(name)) in suffixes]

    text = () if only_tables else _TEXT + _MARKUP
    if version == 1:
        names = [name for name in ending_in(*text, *tables.JSON_LINES) if not name.lower().endswith(".gz")]
        return {"train": names} if names else {}
    names = ending_in(*text, *tables.SUFFIXES)
    names = [name for name in names if not _ABOUT_THE_DATA.fullmatch(Path(name).name)] or names
    # Pages of a manual have no splits, whatever their titles. JSON files beside texts are mostly settings.
    found = {name: None if suffix_of(Path(name)) in _MARKUP else _split_in(name) for name in names}
    has_train_table = any(found[name] == "train" for name in ending_in(*tables.SUFFIXES))
    settings = set(ending_in(".json") if ending_in(*text) else ())
    splits: dict[str, list[str]] = {}
    for name, split in found.items():
        if split or not (has_train_table or name in settings):
            splits.setdefault(split or "train", []).append(name)
    return splits


def _is_saved(root: Path) -> bool:
    return (root / "dataset_dict.json").exists() or all(
        (root / n).exists() for n in ("state.json", "dataset_info.json")
    )


def _is_dataset(root: Path) -> bool:
    """Whether it is a name on the Hub, a folder from `save_to_disk`, or one whose card says what its splits are."""
    if not root.exists():
        return len(root.parts) == 2 and not root.parent.exists()
    card = root / "README.md"
    return _is_saved(root) or (card.is_file() and bool(re.match(rb"(?s)---.*\nconfigs:.*\n---", card.read_bytes())))


def _parts_of_dataset(data: str, setting: str) -> dict[str, list[Path]]:
    """The Arrow files of each split."""
    require_package("datasets", setting)
    import datasets

    root = Path(data).expanduser()
    try:
        if _is_saved(root):
            loaded = datasets.load_from_disk(root, keep_in_memory=False)
        else:
            name, _, subset = (str(root), "", "") if root.exists() else data.partition(":")
            loaded = datasets.load_dataset(name, subset or None, keep_in_memory=False)
    except Exception as error:  # Each format and each fault of the network has its own.
        why = " ".join(str(error).strip().splitlines()[:2])
        fix = "Give a file or folder that exists, or a dataset on the Hugging Face Hub as OWNER/NAME[:SUBSET]."
        raise refusal(f"{setting} cannot be loaded", why, fix) from None
    parts = loaded if isinstance(loaded, dict) else {"train": loaded}
    return {str(name): [Path(file["filename"]) for file in part.cache_files] for name, part in parts.items()}


def _splits_of_dataset(names: list[str], setting: str) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for split in ("train", "validation", "test"):
        found: list[str] = [split] if split in names else [name for name in names if _split_in(name) == split]
        if split == "train" and len(found := found or [name for name in names if not _split_in(name)]) > 1:
            why = f"Each of {_listed(found)} could be the split to train on."
            raise refusal(setting, why, "Save the one that you mean with to_parquet, and name that file.")
        splits |= {split: found} if found else {}
    return splits

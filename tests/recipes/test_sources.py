"""Tables, folders and datasets as `recipe.data`."""

import gzip
import json
import sys
from pathlib import Path

import pytest

from launcher import Refusal
from launcher.config.compose.composer import Request, compose
from launcher.recipes.gpt import Gpt
from launcher.recipes.tables import read_rows

TEXTS = ['Grüße, "Welt"; ok', "two\nlines", "007"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
JOINED = "".join(f"{text}\n" for text in TEXTS)
CSV = 'id,text\n0,"Grüße, ""Welt""; ok"\n1,"two\nlines"\n2,007\n'
SEMICOLONS = 'id;text\n0;"Grüße, ""Welt""; ok"\n1;"two\nlines"\n2;007\n'
FILES = {
    "clean.csv": CSV.encode(),
    "excel.CSV": ("sep=;\n" + SEMICOLONS + ";\n;\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "titles.csv": ("Tickets, May\n\n" + CSV.replace("id,text", "ID, Text ").replace("\n2", "\n\n \n2")).encode(),
    "spaces.csv": 'id, text\n0, "Grüße, ""Welt""; ok"\n1, "two\nlines"\n2, 007'.encode(),
    "one-column.csv": 'text\nGrüße, "Welt"; ok\n"two\nlines"\n007\n'.encode(),
    "unicode.tsv": 'id\ttext\n0\tGrüße, "Welt"; ok\n1\t"two\nlines"\n2\t007\n'.encode("utf-16"),
    "array.json": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    "lines.json": "\n".join(map(json.dumps, [*ROWS, {}, {"id": 3, "text": None}])).replace("text", "TEXT").encode(),
    "packed.jsonl.gz": gzip.compress("\n".join(map(json.dumps, ROWS)).encode()),
}


def text_of(data, split="train", **arguments):
    dataset = Gpt(data, **arguments).dataset(split)
    return dataset and dataset.tokens.tobytes().decode()


def folder(**files):
    for name, text in files.items():
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_text(text)
    return "data"


@pytest.mark.parametrize("name", FILES)
def test_a_table_gives_its_column_however_it_was_saved_and_needs_no_extra(monkeypatch, name):
    for package in ("pyarrow", "datasets"):
        monkeypatch.setitem(sys.modules, package, None)
    Path(name).write_bytes(FILES[name])
    assert text_of(name, validation_tokens=0) == JOINED


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.csv", "id;body\n1;a\n", r"no column 'text'; its fields are \['id', 'body'\].*recipe.text_field"),
        ("a.csv", "id,text\n1,a\n2,b, c\n", "line 3.*3 cells, and the header has 2"),
        ("a.csv", "id,text\n1\n", "line 2.*no cell for the column 'text'"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,"open\n3,c\n', "line 4.*starts with a quote"),
        ("a.tsv", 'id\ttext\n1\t"Hi" she said\n', "line 2.*starts with a quote"),
        ("a.csv", "text,text\na,b\n", "two columns named 'text'"),
        ("a.csv", "Text,TEXT\na,b\n", "Both 'Text' and 'TEXT'"),
        ("a.csv", "id,text\n", "no text to learn from"),
        ("a.json", '[\n{"text": "a"},\n]', "line [23].*not JSON"),
        ("a.json", '[{"text": "a"}, 5]', "item 2.*not a JSON object"),
        ("a.jsonl.gz", "not packed", "cannot be read.*Not a gzipped file"),
        ("a.parquet", "", "pip install pyarrow"),
    ],
)
def test_an_unclear_table_is_refused(monkeypatch, name, text, words):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    Path(name).write_text(text)
    with pytest.raises(Refusal, match=f"(?s){words}"):
        text_of(name)


def test_parquet_is_read_without_the_readme_beside_it():
    parquet = pytest.importorskip("pyarrow.parquet")
    data = folder(**{"README.md": "About the data."})
    parquet.write_table(sys.modules["pyarrow"].Table.from_pylist([*ROWS, {}]), "data/a.parquet")
    assert text_of(data, validation_tokens=0) == JOINED
    with pytest.raises(Refusal, match=r"no column 'body'; its fields are \['id', 'text'\]"):
        text_of(data, text_field="body")
    Path("data/a.parquet").write_text("damaged")
    with pytest.raises(Refusal, match=r"a\.parquet cannot be read"):
        text_of(data)


def test_objects_in_parquet_come_back_as_they_were_written():
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    calls = [[{"arguments": {"x": 1}}], [{"arguments": {"y": "2"}}]]
    columns = {"plain": calls}
    if hasattr(pyarrow, "json_"):  # From pyarrow 19 on, `datasets` can store them so.
        as_json = pyarrow.array([json.dumps(each[0]) for each in calls], pyarrow.json_())
        columns["json"] = pyarrow.ListArray.from_arrays([0, 1, 2], as_json)
    parquet.write_table(pyarrow.table(columns), "a.parquet")
    assert [row.values for row in read_rows(Path("a.parquet"), columns)] == [dict.fromkeys(columns, c) for c in calls]


@pytest.mark.parametrize(
    "names", [("train.csv", "dev.csv", "test.csv"), ("x/train-00.csv", "Valid/a.csv", "wiki.test.csv")]
)
def test_a_folders_splits_are_kept_apart_and_the_files_are_named(capsys, names):
    data = folder(**{name: f"text\n{text}" for name, text in zip((*names, "all.csv"), "abcd", strict=True)})
    assert [text_of(data, split) for split in ("train", "validation", "test")] == ["a\n", "b\n", "c\n"]
    assert text_of(data, "validation", validation_tokens=0) is None
    Gpt(data).prepare()
    assert capsys.readouterr().out.splitlines() == [
        f"Using data, 2 tokens. Read: {names[0]}. Left out: all.csv, {names[2]}.",
        f"Using data for validation, 2 tokens. Read: {names[1]}.",
    ]


def test_the_pages_of_a_manual_are_no_splits():
    data = folder(**{"a.md": "a", "package.json": "{}", "testing.md": "b", "training.md": "c"})
    assert text_of(data, validation_tokens=0) == "a\n\nb\n\nc\n\n"


def test_a_folder_without_a_training_split_is_refused():
    with pytest.raises(Refusal, match=r"no train split, only test\.txt"):
        text_of(folder(**{"test.txt": "a"}))


def test_the_first_version_reads_a_folder_whole_and_a_csv_file_as_text():
    data = folder(**{"README.md": "a", "b.csv": CSV, "test.txt": "c", "train.txt": "d"})
    assert text_of(data, validation_tokens=0, version=1) == "a\n\nc\n\nd\n\n"
    assert text_of("data/b.csv", validation_tokens=0, version=1) == CSV + "\n"


def test_a_datasets_name_is_no_path_unless_it_looks_like_a_file():
    assert compose(Request(["recipe=gpt", "recipe.data=owner/name:small"])).config.recipe["data"] == "owner/name:small"
    for data in ("owner/a.csv", f"{folder(a='')}/typo", "typo"):
        with pytest.raises(Refusal, match="no such file"):
            compose(Request(["recipe=gpt", f"recipe.data={data}"]))


@pytest.mark.long
@pytest.mark.parametrize("kind", ["saved", "card", "name"])
def test_a_dataset_gives_its_own_splits(monkeypatch, tmp_path, kind):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    parts = {"train_sft": datasets.Dataset.from_list(ROWS), "validation": datasets.Dataset.from_list(ROWS[2:])}
    datasets.DatasetDict(parts).save_to_disk(data := "saved")
    if kind == "card":
        card = "---\nconfigs:\n- config_name: default\n  data_files:\n  - {split: train, path: b.csv}\n"
        card += "  - {split: validation, path: a.csv}\n---\n"
        data = folder(**{"README.md": card, "b.csv": CSV, "a.csv": "id,text\n1,seven\n"})
    elif kind == "name":
        hub = {("owner/tickets", "small"): datasets.load_from_disk("saved")}
        monkeypatch.setattr(datasets, "load_dataset", lambda name, subset, **options: hub[name, subset])
        data = "owner/tickets:small"
        with pytest.raises(Refusal, match=r"recipe\.data=owner/other cannot be loaded"):
            text_of("owner/other")
    assert [text_of(data), text_of(data, "validation")] == [JOINED, "seven\n" if kind == "card" else "007\n"]

import codecs
import math
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from launcher import Refusal
from launcher.recipes import corpus, texts
from launcher.recipes.sources import Sources

TEXT = "Grüße, 世界\n  indented\nlast 🙂\n"
JSON_LINES = '{"text": "Grüße\\n\\n世界"}\n{"id": 2, "text": "last 🙂"}\n'
SAVED_AS = {
    "clean": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \t\n\n")).encode(),
    "no last newline": lambda text: text[:-1].encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-le"),
    "utf-16-be unmarked": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "joined with cat": lambda text: b"".join(line.encode("utf-8-sig") for line in text.splitlines(keepends=True)),
}


def load(path, text_field="text", encoding=corpus.BYTES):
    return corpus.load_tokens(Sources(str(path), 0).find("train"), text_field, encoding)


def read(path, text_field="text"):
    return load(path, text_field).tobytes().decode()


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_read_the_same_however_they_were_saved(tmp_path, form):
    (tmp_path / "a.txt").write_bytes(SAVED_AS[form](TEXT))
    (tmp_path / "a.jsonl").write_bytes(SAVED_AS[form](JSON_LINES))
    assert read(tmp_path / "a.txt") == TEXT + "\n"
    assert read(tmp_path / "a.jsonl") == "Grüße\n\n世界\nlast 🙂\n"


def test_a_folder_is_read_by_name_without_hidden_or_other_files(tmp_path):
    files = {"b.TXT": "b", "a/z.md": "a", "c.jsonl": '{"body": "c"}', ".git/x.txt": "no", "d.png": "no", "e.txt": ""}
    for name, text in files.items():
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_text(text)
    assert read(tmp_path / "data", "body") == "a\n\nb\n\nc\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "not JSON"),
        (b"[", "\n.*one JSON array"),
        (b'{"text": "a\0"}', "a NUL character"),
        (b'["text"]', "not a JSON object"),
        (b'{"body": "x"}', "no column 'text'; its fields are .'body'."),
        (b'{"text": 5}', "not a string"),
        (b'{"text": "\\ud83d"}', "half of a surrogate pair"),
        (b'{"text": "caf\xe9"}', "not text in UTF-8"),
        pytest.param(b"[" * 200_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_line_is_named_and_leaves_no_cache(tmp_path, token_cache, line, message):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "fine"}\r\n\r\n' + line + b"\n")
    with pytest.raises(Refusal, match=rf"a\.jsonl, line 3\.\n.*{message}"):
        read(tmp_path / "a.jsonl")
    assert list(token_cache.iterdir()) == []


def test_a_bad_byte_is_found_far_into_a_text(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"fine\n" * 50_000 + b"caf\xe9\n")
    with pytest.raises(Refusal, match="line 50001"):
        read(tmp_path / "a.txt")


def test_a_line_is_read_whole_up_to_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "MAX_LINE", 300_000)
    (tmp_path / "a.txt").write_text("abc" * 100_000)
    assert read(tmp_path / "a.txt") == "abc" * 100_000 + "\n\n"
    (tmp_path / "b.txt").write_text("abc" * 100_001)
    with pytest.raises(Refusal, match="may hold 300,000 characters"):
        read(tmp_path / "b.txt")


def test_no_text_is_refused(tmp_path):
    with pytest.raises(Refusal, match="no such file"):
        read(tmp_path / "a.txt")
    with pytest.raises(Refusal, match="No file in it ends in"):
        read(tmp_path)
    (tmp_path / "a.txt").write_text("\n \n")
    with pytest.raises(Refusal, match="no text to learn from"):
        read(tmp_path / "a.txt")


def test_a_cache_that_cannot_be_written_is_refused(token_cache):
    token_cache.parent.write_text("a file in the way")
    with pytest.raises(Refusal, match="XDG_CACHE_HOME"):
        corpus.load_tokens(None, "text", corpus.BYTES)


def test_text_is_converted_once_and_again_when_it_changes(tmp_path):
    seen = []
    encoding = corpus.Encoding("lengths", 70_001, lambda texts: seen.extend(texts) or [[len(texts[0])]], end=70_000)
    for text in ("one\n", "three\n"):
        (tmp_path / "a.txt").write_text(text)
        for _ in range(2):
            assert load(tmp_path / "a.txt", "text", encoding).tolist() == [len(text), 70_000]
    assert seen == ["one\n", "three\n"]


def test_jobs_may_convert_the_same_text_at_once(tmp_path, token_cache):
    (tmp_path / "a.txt").write_text("a line\n" * 50_000)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(read, [tmp_path / "a.txt"] * 4)) == {"a line\n" * 50_000 + "\n"}
    assert len(list(token_cache.iterdir())) == 1


def test_a_large_text_is_never_held_in_memory(tmp_path):
    (tmp_path / "a.txt").write_text(("x" * 999 + "\n") * 20_000)
    tracemalloc.start()
    tokens = load(tmp_path / "a.txt")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(tokens) == 20_000_001 and peak < 2_000_000


def test_every_token_but_the_first_is_a_target_in_exactly_one_split():
    def targets(split):
        dataset = corpus.windows(np.arange(50), split, context=4, validation_tokens=1000)
        for inputs, wanted in dataset:
            real = wanted != corpus.PADDING
            assert (inputs[real] + 1).tolist() == wanted[real].tolist()
            assert corpus.count_targets(wanted) == len(wanted[real]) > 0
            yield from wanted[real].tolist()

    assert list(targets("train")) == list(range(1, 45))
    assert list(targets("validation")) == [45, 46, 47, 48, 49]
    assert corpus.windows(np.arange(50), "validation", context=4, validation_tokens=0) is None


def test_a_diverged_loss_has_infinite_perplexity():
    assert corpus.perplexity(math.log(8)) == pytest.approx(8)
    assert corpus.perplexity(1e4) == math.inf

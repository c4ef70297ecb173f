import gzip
import runpy
import struct
import sys
from pathlib import Path

import pytest
import torch

from launcher import Refusal
from launcher.recipes.digits import SAMPLE_DIR, Digits, check_digits

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
TWO_IMAGES = struct.pack(">4I", 2051, 2, 28, 28) + bytes([0] * 784 + [255] * 784)
TWO_LABELS = struct.pack(">2I", 2049, 2) + bytes([7, 3])


def test_the_sample_is_the_start_of_mnist_and_says_that_it_is_a_sample(capsys):
    train, test = Digits(None, "train", 0, 1), Digits(None, "validation", 0, 1)
    assert (len(train), len(test)) == (6000, 1000)
    assert [train[index][1] for index in range(5)] == [5, 0, 4, 1, 9]
    assert [test[index][1] for index in range(5)] == [7, 2, 1, 0, 4]
    check_digits(None)
    assert "sample of MNIST" in capsys.readouterr().out


def test_a_batch_holds_the_same_as_its_examples():
    digits = Digits(None, "validation", 0.1307, 0.3081)
    for index, (image, label) in zip([9, 0, 9], digits.__getitems__([9, 0, 9]), strict=True):
        assert image.shape == (1, 28, 28)
        assert torch.equal(image, digits[index][0]) and label == digits[index][1]


@pytest.mark.parametrize("place", [".", "raw", "MNIST/raw"])
@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress), (".gz", bytes), ("", gzip.compress)])
def test_files_are_read_in_any_layout_gzipped_or_not(tmp_path, place, suffix, pack):
    (tmp_path / place).mkdir(parents=True, exist_ok=True)
    (tmp_path / place / f"{IMAGES}{suffix}").write_bytes(pack(TWO_IMAGES))
    (tmp_path / place / f"{LABELS}{suffix}").write_bytes(pack(TWO_LABELS))
    digits = Digits(str(tmp_path), "train", mean=0.5, std=0.25)
    assert [(image.unique().tolist(), label) for image, label in digits] == [([-2.0], 7), ([2.0], 3)]


BAD_FILES = {
    "cut": (TWO_IMAGES[:-1], TWO_LABELS, f"{IMAGES} is cut short"),
    "cut gzip": (gzip.compress(TWO_IMAGES)[:-6], TWO_LABELS, f"{IMAGES} is cut short or damaged"),
    "long": (TWO_IMAGES + b"x", TWO_LABELS, "longer than its header"),
    "empty": (b"", TWO_LABELS, "not a file of MNIST images"),
    "web page": (b"<html>404 Not Found</html>", TWO_LABELS, "not a file of MNIST images"),
    "swapped": (TWO_IMAGES, TWO_IMAGES, "not a file of MNIST labels"),
    "size": (struct.pack(">4I", 2051, 2, 32, 32), TWO_LABELS, "32×32, not 28×28"),
    "huge": (struct.pack(">4I", 2051, 2**31, 28, 28), TWO_LABELS, "header says 2,147,483,648 images"),
    "unequal": (TWO_IMAGES, struct.pack(">2I", 2049, 1) + b"\1", "2 images and 1 labels"),
    "label": (TWO_IMAGES, TWO_LABELS[:-1] + b"\x0a", "holds the label 10"),
}


@pytest.mark.parametrize("fault", BAD_FILES)
def test_a_bad_file_is_refused_by_name(tmp_path, fault):
    images, labels, message = BAD_FILES[fault]
    (tmp_path / IMAGES).write_bytes(images)
    (tmp_path / LABELS).write_bytes(labels)
    with pytest.raises(Refusal, match=message):
        check_digits(str(tmp_path))


def test_missing_files_are_refused(tmp_path):
    with pytest.raises(Refusal, match=f"neither {IMAGES} nor"):
        check_digits(str(tmp_path))
    with pytest.raises(Refusal, match="no such folder"):
        check_digits(str(tmp_path / "absent"))


def test_the_script_cuts_the_shipped_sample_from_the_full_files(full_mnist, tmp_path, monkeypatch):
    assert len(Digits(str(full_mnist), "train", 0, 1)) == 60_000
    monkeypatch.setattr(sys, "argv", ["cut", str(full_mnist), "--out", str(tmp_path)])
    runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "cut_mnist_sample.py"), run_name="__main__")
    cut, shipped = (
        {path.name: gzip.decompress(path.read_bytes()) for path in folder.glob("*.gz")}
        for folder in (tmp_path, SAMPLE_DIR)
    )
    assert len(cut) == 4 and cut == shipped

"""Text as tokens in a cached file, which all slots map into memory."""

import hashlib
import math
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset

from launcher import refusal
from launcher.recipes.texts import documents, find_files, manual

# The target that cross_entropy ignores.
PADDING = -100
# Raise it when the same files would give other tokens, so that old caches are not used.
_CACHE_FORMAT = 1

Tokens = np.ndarray | list[int]


@dataclass(frozen=True)
class Encoding:
    """How text becomes tokens below `size`. `name` keys the cache; the token `end` follows each document."""

    name: str
    size: int
    encode: Callable[[str], Tokens]
    end: int | None


BYTES = Encoding("utf-8", 256, lambda text: np.frombuffer(text.encode(), np.uint8), end=ord("\n"))


class Windows(Dataset):
    """Pairs of `context` tokens and the tokens that follow each. The last pair is padded."""

    def __init__(self, tokens: np.ndarray, context: int) -> None:
        self.tokens, self.context = tokens, context

    def __len__(self) -> int:
        return math.ceil((len(self.tokens) - 1) / self.context)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        start = range(len(self))[index] * self.context
        window = self.tokens[start : start + self.context + 1]
        inputs, targets = np.zeros(self.context, np.int64), np.full(self.context, PADDING, np.int64)
        inputs[: len(window) - 1], targets[: len(window) - 1] = window[:-1], window[1:]
        return torch.from_numpy(inputs), torch.from_numpy(targets)


def windows(tokens: np.ndarray, split: str, context: int, validation_tokens: int) -> Windows | None:
    """Validation gets the last `validation_tokens`, but a tenth of the text at most; training gets the rest."""
    if split not in ("train", "validation"):
        return None
    cut = len(tokens) - min(validation_tokens, len(tokens) // 10)
    if split == "train":
        return Windows(tokens[:cut], context)
    # The token before the cut is only an input here, so that every held-out token is a target.
    return Windows(tokens[cut - 1 :], context) if cut < len(tokens) else None


def count_targets(targets: torch.Tensor) -> int:
    return int((targets != PADDING).sum())


def perplexity(loss: float) -> float:
    try:
        return math.exp(loss)
    except OverflowError:
        return math.inf


def describe(data: str | None, tokens: np.ndarray) -> str:
    if data is None:
        return f"Using Python's own manual, {len(tokens):,} tokens. Set recipe.data for your text."
    return f"Using {data}, {len(tokens):,} tokens."


def load_tokens(data: str | None, text_field: str, encoding: Encoding, key: str = "data") -> np.ndarray:
    """The tokens of a file or folder, or of Python's manual, memory-mapped. The first call converts the text.

    `recipe.KEY` has named the data.
    """
    source: Iterable[Iterable[str]]
    if data is None:
        source = [list(document) for document in manual()]
        identity: object = source
    else:
        files = find_files(data, key)
        source, identity = documents(files, text_field), identity_of(files)
    dtype = np.min_scalar_type(encoding.size - 1)
    path = cached_file((identity, text_field, encoding.name, encoding.end), dtype, _encoded(source, encoding))
    if path.stat().st_size < 2 * dtype.itemsize:
        raise refusal(f"recipe.{key}={data}", "It holds no text to learn from.", "Give a file with text in it.")
    return np.asarray(np.memmap(path, dtype, mode="r"))


def _encoded(source: Iterable[Iterable[str]], encoding: Encoding) -> Iterator[Tokens]:
    for document in source:
        length = 0
        for tokens in map(encoding.encode, document):
            length += len(tokens)
            yield tokens
        if length and encoding.end is not None:
            yield [encoding.end]


def identity_of(files: Iterable[Path]) -> list[tuple[str, int, int]]:
    """Changes when one of the files does."""
    return [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def cached_file(identity: tuple[object, ...], dtype: np.dtype, parts: Iterable[Tokens]) -> Path:
    """The cache's file for `identity`. `parts` is read only if that file is not there yet."""
    key = hashlib.sha256(ascii((_CACHE_FORMAT, *identity)).encode())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "amp-launcher"
    path = cache / f"tokens-{key.hexdigest()[:32]}.{dtype}"
    if not path.exists():
        try:
            _write(parts, dtype, path)
        except OSError as error:
            fix = "Set XDG_CACHE_HOME to a folder with room for the text."
            raise refusal(f"{cache} cannot be written", f"{error.strerror}.", fix) from None
    return path


def _write(parts: Iterable[Tokens], dtype: np.dtype, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Other nodes and jobs may be converting the same text: each writes a file of its own, with the same bytes.
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with partial.open("wb") as file:
            for part in parts:
                file.write(np.asarray(part, dtype).tobytes())
            file.flush()
            os.fsync(file.fileno())
        # On a network file system, replacing a file would break the processes that have mapped it.
        if not path.exists():
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)

"""Text as tokens in a cached file, which all slots map into memory."""

import hashlib
import math
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch.utils.data import Dataset

from launcher import refusal
from launcher.recipes.sources import Source, Sources
from launcher.recipes.texts import PIECE, manual

# The target that cross_entropy ignores.
PADDING = -100
# Raise it when the same files would give other tokens, so that old caches are not used.
_CACHE_FORMAT = 3

Tokens = np.ndarray | list[int]
T = TypeVar("T")


@dataclass(frozen=True)
class Encoding:
    """How texts become tokens below `size`. `name` keys the cache. Each document gets `start` before it, and `end`."""

    name: str
    size: int
    encode: Callable[[list[str]], Sequence[Tokens]]
    end: int | None
    start: tuple[int, ...] = ()


BYTES = Encoding("utf-8", 256, lambda texts: [np.frombuffer(text.encode(), np.uint8) for text in texts], end=ord("\n"))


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


def text_dataset(
    sources: Sources, split: str, tokens_of: Callable[[Source | None], np.ndarray], context: int
) -> Windows | None:
    if split != "train" and (source := sources.find(split)):
        return Windows(tokens_of(source), context)
    return windows(tokens_of(sources.find("train")), split, context, sources.held_out_tokens())


def describe(source: Source | None, tokens: np.ndarray) -> str:
    if source is None:
        return f"Using Python's own manual, {len(tokens):,} tokens. Set recipe.data for your text."
    return source.describe(f"{len(tokens):,} tokens")


def load_tokens(source: Source | None, text_field: str, encoding: Encoding) -> np.ndarray:
    """The tokens of the source, or of Python's manual, memory-mapped. The first call converts the text."""
    documents: Iterable[Iterable[str]]
    if source is None:
        documents = [list(document) for document in manual()]
        identity: object = documents
    else:
        documents, identity = source.documents(text_field), source.identity()
    dtype = np.min_scalar_type(encoding.size - 1)
    key = (identity, text_field, encoding.name, encoding.start, encoding.end)
    path = cached_file(key, dtype, _encoded(documents, encoding))
    if source and path.stat().st_size < 2 * dtype.itemsize:
        raise refusal(source.setting, "It holds no text to learn from.", "Give a file with text in it.")
    return np.asarray(np.memmap(path, dtype, mode="r"))


def _encoded(documents: Iterable[Iterable[str]], encoding: Encoding) -> Iterator[Tokens]:
    numbered = ((number, piece) for number, document in enumerate(documents) for piece in document)
    end, current = [] if encoding.end is None else [encoding.end], None
    for batch in in_batches(numbered, lambda each: len(each[1])):
        for (number, _), tokens in zip(batch, encoding.encode([piece for _, piece in batch]), strict=True):
            if len(tokens) and number != current:
                yield ([] if current is None else end) + missing_start(tokens, encoding.start)
                current = number
            yield tokens
    if current is not None:
        yield end


def missing_start(tokens: Tokens, start: Sequence[int]) -> list[int]:
    """A text that comes from a chat template has its start token already."""
    return [] if list(tokens[: len(start)]) == list(start) else list(start)


def in_batches(items: Iterable[T], characters: Callable[[T], int]) -> Iterator[list[T]]:
    """A tokenizer shares a list of texts among all cores."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        if (size := size + characters(item) + 1) >= 4 * PIECE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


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

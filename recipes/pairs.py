"""Pairs of an input and a target text, as tokens in a cached file that all slots map into memory."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from launcher import refusal
from launcher.recipes import corpus
from launcher.recipes.sources import Source

Pair = tuple[torch.Tensor, torch.Tensor]
TokenPair = tuple[list[int], list[int]]
# In the file, this follows each input and each target.
_END = -1


def marked(tokens: Any) -> Any:
    """A token of an input that is learnt too, as a chat's earlier answers are, is negative. This also converts back."""
    return -2 - tokens


class Pairs(Dataset):
    """The tokens of each input and of its target. A pair without a target has no target tokens.

    A row of `bounds` has where an input starts in `tokens`, where its target starts, and where the next pair starts.
    """

    def __init__(self, tokens: np.ndarray, bounds: np.ndarray, left_out: int = 0) -> None:
        self.tokens, self.bounds, self.left_out = tokens, bounds, left_out

    def __len__(self) -> int:
        return len(self.bounds)

    def __getitem__(self, index: int) -> Pair:
        start, middle, end = self.bounds[index]
        source, target = self.tokens[start : middle - 1], self.tokens[middle : end - 1]
        return torch.from_numpy(source.astype(np.int64)), torch.from_numpy(target.astype(np.int64))

    def lengths(self) -> np.ndarray:
        """Of each pair's input and target."""
        return np.diff(self.bounds) - 1

    def widths(self, is_seq2seq: bool, context: int) -> np.ndarray:
        """The padded tokens of each pair. `context` is as for `collate_pairs`."""
        sources, targets = self.lengths().T
        if is_seq2seq:
            return _padded(sources, context) + _padded(targets, context)
        return _padded(sources + np.maximum(targets - 1, 0), context)

    def part(self, split: str, validation_tokens: int) -> "Pairs | None":
        """For "validation", the last pairs up to `validation_tokens`, but a tenth at most. For "train", the rest."""
        tokens_before = np.concatenate([[0], self.lengths().sum(axis=1).cumsum()])
        first = np.searchsorted(tokens_before, tokens_before[-1] - validation_tokens, "right") - 1
        cut = max(first, len(self) - len(self) // 10)
        if split == "train":
            return Pairs(self.tokens, self.bounds[:cut])
        return Pairs(self.tokens, self.bounds[cut:]) if cut < len(self) else None

    def describe(self, source: Source, context: int, is_chat: bool) -> str:
        lengths = self.lengths()
        text = source.describe(f"{len(self):,} {'chats' if is_chat else 'pairs'}")
        if full := int(((lengths.sum(axis=1) if is_chat else lengths.max(axis=1)) >= context).sum()):
            text += f" In {full:,} of them a text reaches recipe.context={context} tokens, and is cut there."
        if self.left_out:
            text += f" {self.left_out:,} more are left out, as no answer starts within recipe.context={context} tokens."
        if unlabelled := int((lengths[:, 1] == 0).sum()):
            text += f" {unlabelled:,} of them have no target, so they are not scored."
        return text


def encode_pairs(
    source: Source, fields: tuple[str, str], tokenizer: Any, context: int, is_seq2seq: bool, start: Sequence[int] | None
) -> Iterator[TokenPair]:
    """Each text gets `context` tokens at most, and an input begins with `start`. With None, the tokenizer decides."""
    # A tokenizer remembers how it has cut a text, and would be exported with that.
    tokenizer, cut = copy.deepcopy(tokenizer), {"truncation": True, "max_length": context}
    # A causal model goes on from the end of its input, so that end must stay.
    tokenizer.truncation_side = "right" if is_seq2seq else "left"
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def inputs_of(texts: list[str]) -> list[list[int]]:
        if start is None:
            return tokenizer(texts, **cut)["input_ids"]
        whole = (corpus.missing_start(each, start) + each for each in plain_tokens(tokenizer, texts))
        return [each[: len(start)] + each[len(start) + max(0, len(each) - context) :] for each in whole]

    def targets_of(texts: list[str]) -> list[list[int]]:
        if is_seq2seq:
            return tokenizer(text_target=texts, **cut)["input_ids"]
        whole = (
            each if start is not None and each[-1:] == end else each + end for each in plain_tokens(tokenizer, texts)
        )
        return [each[:context] for each in whole]

    for batch in corpus.in_batches(_text_pairs(source, *fields), lambda pair: len(pair[0]) + len(pair[1] or "")):
        inputs, targets = inputs_of([text for text, _ in batch]), targets_of([text or "" for _, text in batch])
        for (_, text), tokens, target in zip(batch, inputs, targets, strict=True):
            yield tokens or end or [0], [] if text is None else target  # A model needs at least one token.


def plain_tokens(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    return tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]


def _text_pairs(source: Source, input_field: str, target_field: str) -> Iterator[tuple[str, str | None]]:
    """Only test data may lack targets."""
    for row in source.rows(input_field, target_field):
        has_target = source.split != "test" or row.get(target_field) not in (None, "")
        yield row.text(input_field, "input_field"), row.text(target_field, "target_field") if has_target else None


def load_pairs(source: Source, settings: object, pairs: Iterable[TokenPair]) -> Pairs:
    """`pairs` is read only if the cache has nothing for the source and the settings. An empty input is left out."""
    parts = ([*inputs, _END, *target, _END] for inputs, target in pairs)
    path = corpus.cached_file((source.identity(), source.split == "test", settings), np.dtype(np.int32), parts)
    if not path.stat().st_size:
        raise refusal(source.setting, "It holds no pairs or chats.", "Give a table with one of them in each row.")
    tokens = np.asarray(np.memmap(path, np.int32, mode="r"))
    starts = np.concatenate([[0], np.flatnonzero(tokens == _END) + 1])
    bounds = np.stack([starts[:-1:2], starts[1::2], starts[2::2]], axis=1)
    is_empty = bounds[:, 1] - bounds[:, 0] == 1
    if is_empty.all():
        raise refusal(source.setting, "No answer starts within recipe.context tokens.", "Use a larger recipe.context.")
    return Pairs(tokens, bounds[~is_empty], int(is_empty.sum()))


def collate_pairs(pairs: Sequence[Pair], padding: int, is_seq2seq: bool, context: int = 0) -> list[torch.Tensor]:
    """The model's inputs, their targets, the prompts to generate from, and the mask of the prompts.

    With `context`, the most tokens that a row can have, they are padded to one of a few widths.
    """
    sources, targets = [source for source, _ in pairs], [target for _, target in pairs]
    ones = list(map(torch.ones_like, sources))
    if is_seq2seq:
        width = _padded_width(sources, context)
        prompts, labels = _pad(sources, width, padding), _pad(targets, _padded_width(targets, context), corpus.PADDING)
        return [prompts, labels, prompts, _pad(ones, width, 0)]
    # A causal model reads the input and the target as one text, and learns only the target.
    earlier = [torch.where(source < 0, marked(source), corpus.PADDING)[1:] for source in sources]
    sources = [torch.where(source < 0, marked(source), source) for source in sources]
    inputs = [torch.cat(pair)[:-1] for pair in zip(sources, targets, strict=True)]
    targets = [torch.cat(pair) for pair in zip(earlier, targets, strict=True)]
    # A second width for the prompts would multiply the shapes that a batch can have.
    width = _padded_width(inputs + sources, context)
    prompt_width = width if context else _padded_width(sources, 0)
    prompts, mask = _pad(sources, prompt_width, padding, "left"), _pad(ones, prompt_width, 0, "left")
    return [_pad(inputs, width, padding), _pad(targets, width, corpus.PADDING), prompts, mask]


def _padded_width(rows: Sequence[torch.Tensor], limit: int) -> int:
    return int(_padded(np.array(max(map(len, rows))), limit))


def _padded(lengths: np.ndarray, limit: int) -> np.ndarray:
    """Rounded up as far as `limit` allows: to 16, 32, ... 128, and then to four widths per doubling.

    A GPU chooses its kernels anew for each shape, and each shape needs a CUDA graph of its own.
    """
    step = np.maximum(16, 2 ** np.frexp(lengths)[1] // 8)
    return np.maximum(lengths, np.minimum(lengths + -lengths % step, limit))


def _pad(rows: list[torch.Tensor], width: int, value: int, side: str = "right") -> torch.Tensor:
    return pad_sequence([*rows, rows[0].new_empty(width)], True, value, side)[:-1]

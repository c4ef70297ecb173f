"""Pairs of an input and a target text, as tokens in a cached file that all slots map into memory."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from launcher import refusal
from launcher.recipes import corpus
from launcher.recipes.texts import find_files, is_json_lines, text_pairs

Pair = tuple[torch.Tensor, torch.Tensor]
# In the file, this follows each input and each target.
_END = -1


class Pairs(Dataset):
    """The tokens of each input and of its target. A pair without a target has no target tokens."""

    def __init__(self, tokens: np.ndarray) -> None:
        self.tokens, self.starts = tokens, np.concatenate([[0], np.flatnonzero(tokens == _END) + 1])

    def __len__(self) -> int:
        return len(self.starts) // 2

    def __getitem__(self, index: int) -> Pair:
        first = 2 * range(len(self))[index]
        start, middle, end = self.starts[first : first + 3]
        source, target = self.tokens[start : middle - 1], self.tokens[middle : end - 1]
        return torch.from_numpy(source.astype(np.int64)), torch.from_numpy(target.astype(np.int64))

    def part(self, split: str, validation_tokens: int) -> "Pairs | None":
        """For "validation", the last pairs up to `validation_tokens`, but a tenth at most. For "train", the rest."""
        tokens_before = self.starts[::2] - 2 * np.arange(len(self) + 1)
        first = np.searchsorted(tokens_before, tokens_before[-1] - validation_tokens, "right") - 1
        cut = self.starts[2 * max(first, len(self) - len(self) // 10)]
        if split == "train":
            return Pairs(self.tokens[:cut])
        return Pairs(self.tokens[cut:]) if cut < len(self.tokens) else None

    def describe(self, data: str, context: int) -> str:
        lengths = (np.diff(self.starts) - 1).reshape(-1, 2)
        text = f"Using {data}, {len(self):,} pairs."
        if full := int((lengths >= context).any(axis=1).sum()):
            text += f" In {full:,} of them a text reaches recipe.context={context} tokens, and is cut there."
        if unlabelled := int((lengths[:, 1] == 0).sum()):
            text += f" {unlabelled:,} of them have no target, so they are not scored."
        return text


class PairEncoder:
    """Turns an input or a target into `context` tokens at most, with a Hugging Face tokenizer."""

    def __init__(self, tokenizer: Any, context: int, is_seq2seq: bool) -> None:
        # A tokenizer remembers how it has cut a text, and would be exported with that.
        self.tokenizer, self.context, self.is_seq2seq = copy.deepcopy(tokenizer), context, is_seq2seq
        # A causal model goes on from the end of its input, so that end must stay.
        self.tokenizer.truncation_side = "right" if is_seq2seq else "left"
        self.end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def input(self, text: str) -> list[int]:
        tokens = self.tokenizer(text, truncation=True, max_length=self.context)["input_ids"]
        return tokens or self.end or [0]  # A model needs at least one token.

    def target(self, text: str) -> list[int]:
        if self.is_seq2seq:
            return self.tokenizer(text_target=text, truncation=True, max_length=self.context)["input_ids"]
        return (self.tokenizer.encode(text, add_special_tokens=False, verbose=False) + self.end)[: self.context]


def load_pairs(key: str, data: str, fields: tuple[str, str], encoder: PairEncoder, vocabulary: str) -> Pairs:
    """The pairs in `data`, the value of `recipe.KEY`. Only test data may lack targets.

    `vocabulary` stands for the tokenizer in the cache.
    """
    files, needs_target = find_files(data, key), key != "test_data"
    if Path(data).expanduser().is_dir():
        files = list(filter(is_json_lines, files))

    def parts() -> Iterator[list[int]]:
        for source, target in text_pairs(files, *fields, needs_target):
            yield [*encoder.input(source), _END, *(() if target is None else encoder.target(target)), _END]

    identity = (corpus.identity_of(files), fields, needs_target, vocabulary, encoder.context, encoder.is_seq2seq)
    path = corpus.cached_file(identity, np.dtype(np.int32), parts())
    if not path.stat().st_size:
        raise refusal(f"recipe.{key}={data}", "It holds no pairs.", "Give a JSON Lines file with one pair per line.")
    return Pairs(np.asarray(np.memmap(path, np.int32, mode="r")))


def collate_pairs(pairs: Sequence[Pair], padding: int, is_seq2seq: bool, context: int = 0) -> list[torch.Tensor]:
    """The model's inputs, their targets, the prompts to generate from, and the mask of the prompts.

    With the `context` that the texts were cut at, they are padded to one of a few widths.
    """
    sources, targets = [source for source, _ in pairs], [target for _, target in pairs]
    ones = list(map(torch.ones_like, sources))
    if is_seq2seq:
        width = _padded_width(sources, context)
        prompts, labels = _pad(sources, width, padding), _pad(targets, _padded_width(targets, context), corpus.PADDING)
        return [prompts, labels, prompts, _pad(ones, width, 0)]
    # A causal model reads the input and the target as one text, and learns only the target.
    inputs = [torch.cat([source, target])[:-1] for source, target in pairs]
    targets = [torch.cat([torch.full_like(source[1:], corpus.PADDING), target]) for source, target in pairs]
    # A second width for the prompts would multiply the shapes that a batch can have.
    width = _padded_width(inputs + sources, 2 * context)
    prompt_width = width if context else _padded_width(sources, 0)
    prompts, mask = _pad(sources, prompt_width, padding, "left"), _pad(ones, prompt_width, 0, "left")
    return [_pad(inputs, width, padding), _pad(targets, width, corpus.PADDING), prompts, mask]


def _padded_width(rows: Sequence[torch.Tensor], limit: int) -> int:
    """The longest row, rounded up as far as `limit` allows: to 16, 32, ... 128, and then to four widths per doubling.

    A GPU chooses its kernels anew for each shape, and each shape needs a CUDA graph of its own.
    """
    longest = max(map(len, rows))
    step = max(16, 2 ** longest.bit_length() // 8)
    return max(longest, min(longest + -longest % step, limit))


def _pad(rows: list[torch.Tensor], width: int, value: int, side: str = "right") -> torch.Tensor:
    return pad_sequence([*rows, rows[0].new_empty(width)], True, value, side)[:-1]

"""Calling a recipe's `dataset` so that its random numbers do not put training examples into another split.

`random_split` needs the same numbers in each call, or the splits overlap. Examples from `randn` need other numbers in
each call, or they repeat. So each split starts from the same state, and gets another only if it then repeats examples.
"""

import itertools
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from launcher.data.inspection import find_generators, fingerprint
from launcher.data.micro_batches import examples_at
from launcher.data.named_sets import datasets_by_name
from launcher.data.sample import leaves, read_aside
from launcher.data.seeding import derive_seed, seed_generators, seed_own, set_state, state_of
from launcher.data.streams import is_stream
from launcher.data.streams.rewinding import Rewinder
from launcher.distributed.context import Context

Sets = dict[str, Any]  # a split's datasets by name
_State = list[Any]
_Values = set[tuple[int, int]]  # the number of a part of an example, and its checksum

# Repeats are looked for in the first examples, and then in more, since the data may be shuffled.
_FEW, _MANY, _SECONDS = 32, 4096, 1.0


class Splits:
    """Gives the datasets of each split. All ranks must make the same calls.

    `validation_draws_on` says whether that split gets the numbers after the training split's. None finds it out.
    """

    def __init__(
        self, dataset: Callable[[str], Any], seed: int, workers: int, context: Context, validation_draws_on: bool | None
    ) -> None:
        self._dataset, self._seed, self._workers, self._context = dataset, seed, workers, context
        seed_generators(seed)
        global_ones = (torch.default_generator, np.random.random.__self__, random.random.__self__)  # type: ignore[attr-defined]
        self._generators = [*global_ones, *find_generators({"dataset": dataset}).values()]
        self._start = self._state()
        self.validation_draws_on = validation_draws_on
        self.seconds = 0.0  # of the last call

    def for_training(self) -> list[Sets]:
        train, after_train = self._ask_from(self._start, "train")
        if self.validation_draws_on or _is_same(after_train, self._start):
            return [train, self._ask_from(after_train, "validation")[0]]
        validation, after = self._ask_from(self._start, "validation")
        if self.validation_draws_on is None and not _is_same(after, self._start):
            validation = self._without_repeats("validation", validation, after, train, after_train)
        if not self.validation_draws_on:
            self._restore(after_train)
        return [train, validation]

    def alone(self, split: str) -> Sets:
        """The training split is asked for only if this one draws random numbers."""
        if split == "validation" and self.validation_draws_on:
            return self.for_training()[1]
        sets, after = self._ask_from(self._start, split)
        is_decided = split == "train" or (split == "validation" and self.validation_draws_on is False)
        if is_decided or _is_same(after, self._start):
            return sets
        try:
            train, after_train = self._ask_from(self._start, "train")
        except Exception as error:  # The training data need not be on this machine.
            self._context.note(f'dataset("train") raised {error!r}, so these data are not compared with it.')
            return sets
        return self._without_repeats(split, sets, after, train, after_train)

    def validation_again(self) -> Sets | None:
        """A second call with the same random numbers, which changes no generator. None if the recipe fails then."""
        now = self._state()
        try:
            return self._ask_from(self._last_start, "validation")[0]
        except Exception:
            return None
        finally:
            self._restore(now)

    def _without_repeats(self, split: str, sets: Sets, after: _State, train: Sets, after_train: _State) -> Sets:
        values_of_train = cache(partial(_values_of, train, self._workers))

        def repeats(of: Sets, size: int) -> Counter[int]:
            return self._context.run_on_rank_0(
                lambda: _repeats(_values_of(of, self._workers, size), values_of_train(size))
            )

        self.validation_draws_on = False
        # Calls that draw the same numbers shuffle alike, so repeats would be at the same places.
        if _are_disjoint(train, sets) or (_is_same(after, after_train) and not repeats(sets, _FEW)):
            return sets
        if not (before := repeats(sets, _MANY)):
            return sets
        others = self._ask_from(after_train if split == "validation" else self._state_for(split), split)[0]
        now = repeats(others, _MANY)
        # Some values repeat whatever the seed. And after a split, the same noise is better than the same examples.
        if any(4 * now[part] < before[part] for part in before) and not any(
            4 * before[part] < now[part] for part in now
        ):
            self.validation_draws_on = True
            return others
        return self._ask_from(self._start, split)[0]  # The recipe may keep what it has returned last.

    def _ask_from(self, start: _State, split: str) -> tuple[Sets, _State]:
        self._restore(start)
        self._last_start, started = start, time.monotonic()
        sets = datasets_by_name(self._dataset(split), split)
        self.seconds = time.monotonic() - started
        return sets, self._state()

    def _state_for(self, split: str) -> _State:
        for number, generator in enumerate(self._generators):
            seed_own(generator, derive_seed(self._seed, split, number))
        return self._state()

    def _state(self) -> _State:
        return list(map(state_of, self._generators))

    def _restore(self, state: _State) -> None:
        for generator, each in zip(self._generators, state, strict=True):
            set_state(generator, each)


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return _is_same(list(first.values()), list(second.values()))
    if isinstance(first, list):
        return all(map(_is_same, first, second))
    return np.array_equal(first, second) if isinstance(first, np.ndarray | torch.Tensor) else first == second


def _are_disjoint(train: Sets, sets: Sets) -> bool:
    """Whether all are subsets with indices of their own, as `random_split` gives them."""
    if not all(isinstance(each, Subset) for each in (*train.values(), *sets.values())):
        return False
    return not any(np.isin(each.indices, other.indices).any() for each in sets.values() for other in train.values())


def _repeats(own: _Values, of_train: _Values) -> Counter[int]:
    """For each part of an example, how many of its values are in the training data too. Few may be chance."""
    counts, sizes = (Counter(part for part, _ in values) for values in (own & of_train, own))
    return Counter({part: count for part, count in counts.items() if count >= min(3, sizes[part])})


def _values_of(sets: Sets, workers: int, size: int) -> _Values:
    return {value for each in sets.values() for value in read_aside(partial(_values, each, size), each, workers)}


def _values(dataset: Any, size: int) -> _Values:
    """Those of the first examples. A label is left out, since many examples have the same one."""
    found, deadline = _Values(), time.monotonic() + _SECONDS
    with suppress(Exception), ExitStack() as stack:  # If the data are at fault, training shows that.
        for example in itertools.islice(_examples(dataset, stack), size):
            parts = list(leaves(example))
            rich = [
                each for each in parts if not isinstance(each, np.ndarray) or each.size > 1 or each.dtype.kind == "f"
            ]
            found.update(enumerate(map(fingerprint, rich or [parts])))
            if time.monotonic() > deadline:
                break
    return found


def _examples(dataset: Any, stack: ExitStack) -> Iterator[Any]:
    if is_stream(dataset):
        return iter(stack.enter_context(Rewinder(dataset).borrow()))
    return (examples_at(dataset, [index]) for index in range(len(dataset)))

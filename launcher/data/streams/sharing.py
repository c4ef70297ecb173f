"""Deciding whether all ranks have the same stream, and telling the user."""

import hashlib
import itertools
import pickle
import time
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import IterableDataset

from launcher.data.inspection import tensor_bytes
from launcher.data.micro_batches import MicroBatcher
from launcher.data.seeding import seed_generators
from launcher.data.streams import hugging_face
from launcher.data.streams.rewinding import Rewinder
from launcher.distributed.context import Context
from launcher.distributed.slots import too_few_workers
from launcher.errors import Refusal, refusal
from launcher.structure import map_tensors

# Streams that differ between the ranks are compared whole if they have fewer examples than this.
_SHORT_STREAM = 256
# Of longer ones, up to this many are compared, unless that takes longer than this.
_SAMPLE, _SAMPLE_SECONDS = 4096, 2.0


def check_stream(stream: Any, name: str) -> None:
    if not hasattr(stream, "__iter__"):
        why = f"It is a {type(stream).__name__}, which can be neither indexed nor iterated."
        raise refusal(f"{name} is not a dataset", why, "Give it __len__ and __getitem__, or __iter__.")
    if isinstance(stream, Iterator) and not isinstance(stream, IterableDataset):
        why = "An iterator can be read only once."
        fix = "Return an IterableDataset whose __iter__ starts from the beginning each time."
        raise refusal(f"{name} is an iterator", why, fix)


def is_shared_stream(rewinder: Rewinder, batcher: MicroBatcher, context: Context, streams: str) -> bool:
    """Whether all ranks have the same stream. `streams` is `loader.streams`."""
    if context.size == 1:
        return True
    name, shared = batcher.dataset_name, streams == "shared"
    if streams == "auto":
        with rewinder.borrow() as stream:
            shared = _starts_the_same(stream, batcher, context)
    if not shared and context.slots > context.size:
        raise stream_per_slot(name, context)
    if not shared and batcher.micro_batch_size * (context.size - 1) >= batcher.global_batch_size:
        what = f"micro_batch_size={batcher.micro_batch_size} on {context.size} slots"
        why = f"Each slot has its own stream in {name}, and the batch is full before the last slot reads from it."
        raise refusal(what, why, f"Use micro_batch_size={max(1, batcher.global_batch_size // context.size)}.")
    if shared:
        text = f"{name} is a shared stream: all slots read it, and each keeps its part (loader.streams=shared)."
    else:
        text = f"{name} gives each slot its own stream, and each slot uses all of it (loader.streams=per_slot)."
    if not shared and streams == "auto":
        text += (
            " This is a guess, because the slots' first examples differ. If that only comes from a shuffle without a "
            f"seed, every example is used {context.size} times: give the shuffle a seed."
        )
    context.note(text)
    return shared


def stream_per_slot(name: str, context: Context) -> Refusal:
    return too_few_workers(f"{name} gives each slot its own stream", context.slots, context.size)


def digest_of_start(stream: Any, batcher: MicroBatcher) -> bytes:
    """Stands for the stream's first batch."""
    check_stream(stream, batcher.dataset_name)
    with Rewinder(stream).borrow() as borrowed:
        seed_generators(batcher.reading_seed(0, -1))
        return _digest(_digests(itertools.islice(borrowed, batcher.global_batch_size)))


def _starts_the_same(stream: Any, batcher: MicroBatcher, context: Context) -> bool:
    """Compares the ranks' first batches. Refuses streams that are known to differ only in their order."""
    seed_generators(batcher.reading_seed(0, -1))
    items = iter(stream)
    digests = _digests(itertools.islice(items, batcher.global_batch_size))
    if _all_equal(context.gather(_digest(digests))):
        return True
    digests += _digests(itertools.islice(items, max(0, _SHORT_STREAM - len(digests))))
    whole = _digest(sorted(digests)) if len(digests) < max(_SHORT_STREAM, batcher.global_batch_size) else None
    deadline = time.monotonic() + _SAMPLE_SECONDS
    more = itertools.islice(items, 0 if whole else max(0, _SAMPLE - len(digests)))
    digests += _digests(itertools.takewhile(lambda _: time.monotonic() < deadline, more))
    sources, shuffle = hugging_face.sources_and_shuffle(stream) or (None, None)
    of_ranks = context.gather((whole, sources, shuffle))
    wholes, all_sources, shuffles = zip(*of_ranks, strict=True)
    # If any stream was read to its end, the examples decide.
    is_reshuffled = sources and _all_equal(all_sources) and not _all_equal(shuffles)
    if _all_equal(wholes) if any(wholes) else _share_examples(digests, context) or is_reshuffled:
        raise refusal(
            f"{batcher.dataset_name} is shuffled differently on each slot",
            f"All slots read the same data, so every example would be used {context.size} times per epoch.",
            "Give the shuffle a seed that is the same on all ranks, as in shuffle(seed=0). If each slot is meant to "
            "use all of its stream, add loader.streams=per_slot.",
        )
    return False


def _share_examples(digests: list[bytes], context: Context) -> bool:
    """Whether ranks 0 and 1 have far more examples in common than the repeats within their own streams explain."""
    first, second, *_ = context.gather(digests if context.rank < 2 else None)
    repeats = len(first) - len(set(first)) + len(second) - len(set(second))
    return len(set(first) & set(second)) > 4 + 4 * repeats


def _all_equal(values: Iterable[Any]) -> bool:
    first, *others = values
    return all(other == first for other in others)


def _digests(examples: Iterable[Any]) -> list[bytes]:
    # The pickle of a tensor contains its address, so tensors are replaced by their bytes.
    return [_digest(map_tensors(tensor_bytes, example)) for example in examples]


def _digest(value: Any) -> bytes:
    try:
        return hashlib.sha256(pickle.dumps(value)).digest()
    except (pickle.PicklingError, TypeError, AttributeError):
        return hashlib.sha256(repr(value).encode()).digest()

"""What the pipelines of WebDataset need. This module never imports that library.

A pipeline has no state to save. It is a list of stages: the first ones give the files, and the others the examples in
them. So a pipeline can be run on a few files at a time, and a resume can leave out the files that are finished.
"""

import copy
import itertools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from launcher.data.inspection import held_objects

# The launcher has chosen the shard, so the library must neither split it again nor ask for that.
_SPLITTERS = {"single_node_only", "split_by_node", "split_by_worker"}
_SHUFFLES = {"_shuffle", "detshuffle"}
# These give the same examples whether they see the files together or one by one.
_PER_EXAMPLE = {
    *("StreamingOpen", "FileCache", "url_opener", "tarfile_samples", "tar_file_expander", "group_by_keys"),
    *("_decode", "_xdecode", "_map", "_map_dict", "_map_tuple", "_select", "_rsample", "_associate"),
    *("_to_tuple", "_rename", "_rename_keys", "_extract_keys", "check_empty"),
}


def is_web_dataset(stream: Any) -> bool:
    return any(kind.__module__ == "webdataset.pipeline" for kind in type(stream).__mro__)


def _name(stage: Any) -> str:
    """The name of the library's function or class. It is empty for the user's own stages."""
    function = stage.f if type(stage).__name__ == "FilterFunction" else stage
    named = function if hasattr(function, "__name__") else type(function)
    return named.__name__ if str(getattr(named, "__module__", "")).startswith("webdataset.") else ""


@contextmanager
def without_splitting() -> Iterator[None]:
    """Inside, the library sees one rank. That reaches the pipelines in a mix, or in a class of the user's."""
    if (utils := sys.modules.get("webdataset.utils")) is None:
        yield
        return
    real = utils.pytorch_worker_info
    vars(utils)["pytorch_worker_info"] = lambda group=None: (0, 1, 0, 1)  # rank, ranks, worker, workers
    try:
        yield
    finally:
        vars(utils)["pytorch_worker_info"] = real


def has_unseeded_shuffle(stream: Any) -> bool:
    """Whether a stage seeds its generator from the time, the process or the rank, also inside a mix of pipelines."""
    pipelines = (value.pipeline for _, value in held_objects(stream) if is_web_dataset(value))
    return any(
        _name(stage) == "ResampledShards"
        or (_name(stage) == "_shuffle" and stage.kw.get("rng") is None and stage.kw.get("seed") is None)
        for stage in itertools.chain(*pipelines)
    )


def is_read_by_file(stream: Any) -> bool:
    return is_web_dataset(stream) and _divide(stream) is not None


def parts(stream: Any, epoch: int, first: int, shuffled_files: int) -> Iterator[Any]:
    """Pipelines that together give the stream's examples, from number `first` on.

    Each reads one file, or `shuffled_files` of them if the examples are shuffled.
    """
    if (divided := _divide(stream)) is None:
        yield from [_with_stages(stream, stream.pipeline, epoch)][first:]
        return
    of_files, of_examples = divided
    files = list(_with_stages(stream, of_files, epoch))
    size = shuffled_files if _SHUFFLES & set(map(_name, of_examples)) else 1
    # One file without examples does not make the stream empty.
    of_examples = [stage for stage in of_examples if _name(stage) != "check_empty"]
    for start in range(first * size, len(files), size):
        yield _with_stages(stream, [files[start : start + size], *of_examples], epoch)


def _divide(stream: Any) -> tuple[list[Any], list[Any]] | None:
    """The stages that give the files, and the others. None if a stage may need all examples, as `slice` does."""
    source, *stages = stream.pipeline
    of_files = list(itertools.takewhile(lambda stage: _name(stage) in _SPLITTERS | _SHUFFLES, stages))
    of_examples = stages[len(of_files) :]
    is_one_pass = _name(source) == "SimpleShardList" and stream.repetitions == 1
    if is_one_pass and set(map(_name, of_examples)) <= _PER_EXAMPLE | _SHUFFLES:
        return [source, *of_files], of_examples
    return None


def _with_stages(stream: Any, stages: list[Any], epoch: int) -> Any:
    result = copy.copy(stream)
    result.pipeline = [_at_epoch(stage, epoch) for stage in stages if _name(stage) not in _SPLITTERS]
    return result


def _at_epoch(stage: Any, epoch: int) -> Any:
    """`detshuffle` counts the passes in its own process, which a resume and a loader worker would not continue."""
    if _name(stage) == "detshuffle":
        stage = copy.copy(stage)
        stage.epoch += epoch
    return stage

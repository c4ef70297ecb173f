"""`checkpoint.frozen=false`: leaving out the parameters that `build_model` makes again, and checking that it does."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from launcher.checkpoint.checksums import checksums
from launcher.checkpoint.tensor_file import Tensors
from launcher.checkpoint.weights import with_plain_names
from launcher.distributed.context import Context
from launcher.errors import refusal
from launcher.precision.casting import LOW_DTYPES


class FrozenParameters:
    """The parameters that no optimizer holds, and that still have the values which they were built with.

    All ranks must make the same calls. Names are plain names, and `weights` is the model's `state_dict` as it is saved.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._as_built: dict[str, str] = {}  # their checksums
        self._replaced: set[str] = set()  # by `init_from`

    @contextmanager
    def loading_initial_weights(self, model: torch.nn.Module) -> Iterator[None]:
        """A resume does not read `init_from` again, so checkpoints must hold the weights that it changes."""
        before = checksums(_parameters(model), self._context)
        yield
        after = checksums(_parameters(model), self._context)
        self._replaced = {name for name in after if after[name] != before.get(name)}

    def start(self, model: torch.nn.Module, trained: Collection[int], weights: Tensors) -> None:
        """Comes before any hook runs, and before a checkpoint is loaded. `trained` has parameters' `id`s."""
        names = [name for name, p in _parameters(model).items() if id(p) not in trained and name in weights]
        self._as_built = checksums({name: weights[name] for name in names if name not in self._replaced}, self._context)
        self._note([name for name in names if name in self._replaced], "init_from has changed")

    def unchanged(self, weights: Tensors) -> dict[str, str]:
        """The checksum of each weight that a checkpoint can leave out. One that has changed is saved from then on."""
        now = checksums({name: weights[name] for name in self._as_built if name in weights}, self._context)
        changed = [name for name, checksum in self._as_built.items() if now.get(name) != checksum]
        self._note(changed, "The run has changed")
        for name in changed:
            del self._as_built[name]
        return dict(self._as_built)

    def _note(self, names: list[str], cause: str) -> None:
        if names:
            self._context.note(
                f"{cause} {_some(names)}. build_model() does not make the new values, so checkpoints hold them "
                "even with checkpoint.frozen=false."
            )


def left_out_weights(left_out: dict[str, str], weights: Tensors, source: Path, context: Context) -> Tensors:
    """Those of a new model's `weights` that the checkpoint `source` leaves out. They must have its checksums."""
    if not left_out:
        return {}
    found = {name: weights[name] for name in left_out if name in weights}
    different = list(left_out)
    # At O3, the run has only rounded weights, and `init_from` comes before they are rounded.
    for dtype in (None, *LOW_DTYPES):
        now = checksums({name: found[name] for name in different if name in found}, context, dtype)
        if not (different := [name for name in different if now.get(name) != left_out[name]]):
            return found
    why = (
        f"It was saved with checkpoint.frozen=false, so it has only a checksum of {_some(different)}. "
        "build_model() now gives other values."
    )
    fix = "Build the model from the same pretrained files, code and seed as before, with the same libraries."
    raise refusal(f"the frozen weights are not those of {source}", why, fix)


def _parameters(model: torch.nn.Module) -> Tensors:
    state = with_plain_names(model.state_dict(keep_vars=True))
    return {
        name: value for name, value in state.items() if isinstance(value, torch.nn.Parameter) and not value.is_sparse
    }


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more frozen weights" if len(names) > 3 else "")

"""Running the losses once more, in such a way that the run stays as it was."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from launcher.api.progress import current_run
from launcher.data.seeding import preserving_generators
from launcher.distributed.accelerator import is_gpu
from launcher.engine.runner import Runner
from launcher.model.foreach_writes import seeing_foreach_writes
from launcher.model.places import is_dense
from launcher.model.state_walk import preserving_values
from launcher.model.watched_values import Values
from launcher.torch_private import copy_on_write, is_unwritten

_MAX_COPIED_BYTES = 1 << 22
_outer_trials: list[Values] = []  # A trial may begin inside another.


@contextmanager
def trial(runner: Runner, roots: Mapping[str, Any]) -> Iterator[Callable[[], None]]:
    """Passes inside run eagerly. Afterwards all that can be reached from `roots` has its old value.

    It gives a function that puts those values back between passes, which is much faster than a new trial.
    """
    values, run = Values(roots, all_files=False), current_run()
    tensors = (each for each in values.tensors if is_dense(each) and 0 not in each.stride() and not each.is_inference())
    copies = [(each.data, copy) for each in tensors if (copy := _copy_of(each)) is not None]
    kept = run.log, run.stop_called, runner.current_micro_batch
    run.log = lambda name, value: None
    others = ExitStack()  # for arrays and the user's own generators

    def restore() -> None:
        values.restore()
        for tensor, copy in copies:
            if not is_unwritten(tensor, tensor):
                tensor.copy_(copy)

    def start_again() -> None:
        restore()
        if values.changed():
            others.close()
            others.enter_context(preserving_values(dict(roots)))

    try:
        with others, ExitStack() as stack:
            others.enter_context(preserving_values(dict(roots)))
            stack.enter_context(preserving_generators(runner.context.device))
            if is_gpu(runner.context.device) and not _outer_trials:
                stack.enter_context(seeing_foreach_writes())
            _outer_trials.append(values)
            stack.callback(_outer_trials.pop)
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield start_again
    finally:
        run.log, run.stop_called, runner.current_micro_batch = kept
        restore()


def _copy_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Few passes change a weight or a dataset, and there may be no memory for a copy of them."""
    is_large = tensor.nbytes > _MAX_COPIED_BYTES
    copy = copy_on_write(tensor.data) if is_large or isinstance(tensor, torch.nn.Parameter) else None
    return tensor.detach().clone() if copy is None and not is_large else copy

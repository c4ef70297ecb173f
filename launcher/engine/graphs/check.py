"""Comparing a graph's first replay with an eager pass, in such a way that neither leaves a trace."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch.autograd.graph import get_gradient_edge

from launcher.data.batches import MicroBatch
from launcher.distributed import accelerator
from launcher.distributed.fetch import fetch
from launcher.engine.graphs.captured_pass import CapturedPass, run_eagerly
from launcher.engine.graphs.inputs import inputs_of
from launcher.engine.loss import LossFunction
from launcher.engine.metrics import NamedValues
from launcher.engine.runner import Runner
from launcher.model.foreach_writes import seeing_foreach_writes
from launcher.model.places import is_dense
from launcher.model.state.buffers import LARGE_BYTES
from launcher.parallel.reducers.base import clear_gradients
from launcher.parallel.reducers.sums import GradientSums
from launcher.torch_private import is_unwritten, watch_for_writes


class WrittenWeights:
    """Finds the parameters that passes change in place, as one that updates a teacher does."""

    def __init__(self) -> None:
        self.ids: set[int] = set()

    @contextmanager
    def among(self, tensors: Iterable[torch.Tensor]) -> Iterator[None]:
        """Goes around a pass."""
        marked = [each for each in tensors if isinstance(each, torch.nn.Parameter) and not each.is_cpu]
        for each in marked:
            watch_for_writes(each)
        with seeing_foreach_writes():
            yield
        self.ids |= {id(each) for each in marked if not is_unwritten(each, each)}


class TensorCopies:
    """Copies of the GPU tensors that a pass may change: all but the parameters, and of those the ones in `weights`."""

    def __init__(self, tensors: Iterable[torch.Tensor], weights: Collection[int]) -> None:
        on_gpu = (each for each in tensors if not each.is_cpu and is_dense(each) and 0 not in each.stride())
        chosen = (each for each in on_gpu if id(each) in weights or not isinstance(each, torch.nn.Parameter))
        self._pairs = [(each.data, each.detach().clone()) for each in chosen if not each.is_inference()]

    def mark(self) -> None:
        """From now on, large tensors that nothing writes to are left alone."""
        for tensor, _ in self._pairs:
            if tensor.nbytes >= LARGE_BYTES:
                watch_for_writes(tensor)

    def forget_unwritten(self) -> list[torch.Tensor]:
        """Returns the tensors that may have been written."""
        self._pairs = [pair for pair in self._pairs if not is_unwritten(pair[0], pair[0])]
        return [tensor for tensor, _ in self._pairs]

    def restore(self) -> None:
        for tensor, copy in self._pairs:
            tensor.copy_(copy)


class EagerResult:
    """Runs an eager pass, keeps what it gives, and undoes it. That overwrites `.grad`."""

    def __init__(
        self,
        runner: Runner,
        loss_function: LossFunction,
        micro: MicroBatch,
        weight: float,
        parameters: Sequence[torch.Tensor],
        copies: TensorCopies,
    ) -> None:
        self._micro, self._weight, self._copies, self._tolerance = micro, weight, copies, _tolerance(runner)
        copies.mark()
        clear_gradients(parameters)
        try:
            with _listing_additions(parameters) as additions, seeing_foreach_writes():
                values = run_eagerly(runner, loss_function, micro, weight)
            self.adds_twice = len(set(additions)) < len(additions)
            # The loss may be a view of a tensor that is restored.
            self._values = [(name, value.clone() if torch.is_tensor(value) else value) for name, value in values]
            self._gradients = [parameter.grad for parameter in parameters]
            self._written = [(tensor.clone(), tensor) for tensor in copies.forget_unwritten()]
        finally:
            clear_gradients(parameters)
            copies.restore()

    @property
    def large_written(self) -> list[torch.Tensor]:
        return [tensor for _, tensor in self._written if tensor.nbytes >= LARGE_BYTES]

    def has_overflowed(self) -> bool:
        finite = [each.isfinite().all() for each in self._gradients if each is not None]
        return bool(finite) and not fetch(torch.stack(finite).all())

    def is_replayed_by(self, graph: CapturedPass, sums: GradientSums) -> bool:
        """It overwrites `sums`."""
        if [each is not None for each in self._gradients] != graph.used:
            return False
        if _on_host(self._values) != _on_host(graph.values):
            return False
        sums.restart()
        if not graph.overwrites:
            sums.prepare_for_adding()
        graph.replay(inputs_of(self._micro.batch).tensors, self._micro.seed, self._weight)
        try:
            gradients = [(old, new) for old, new in zip(self._gradients, sums.tensors, strict=True) if old is not None]
            values = ((old, new) for (_, old), (_, new) in zip(self._values, graph.values, strict=True))
            others = [[pair] for pair in (*values, *self._written) if torch.is_tensor(pair[0])]
            return are_alike([gradients, *others], self._tolerance)
        finally:
            self._copies.restore()


@contextmanager
def _listing_additions(parameters: Sequence[torch.Tensor]) -> Iterator[list[int]]:
    """The list gets a parameter's index whenever autograd adds to its `.grad`."""
    additions: list[int] = []
    nodes = {index: get_gradient_edge(each).node for index, each in enumerate(parameters) if each.requires_grad}
    with ExitStack() as hooks:
        for index, node in nodes.items():
            hooks.enter_context(node.register_hook(lambda *_, index=index: additions.append(index)))
        yield additions


def _on_host(values: NamedValues) -> list[tuple[str, str | None]]:
    return [(name, None if torch.is_tensor(value) else repr(value)) for name, value in values]


def _tolerance(runner: Runner) -> float:
    if torch.are_deterministic_algorithms_enabled() or accelerator.is_simulated():
        return 0.0
    # Kernels that add in any order change the last bits, and those of TF32 are as coarse as those of fp16.
    return 4 * max(torch.finfo(each).eps for each in (runner.precision.dtype, torch.float16))


def are_alike(groups: Iterable[Sequence[tuple[torch.Tensor, torch.Tensor]]], tolerance: float) -> bool:
    """Whether each group's second tensors differ from its first by at most this share of their joint norm."""
    verdicts = []
    for pairs in filter(None, groups):
        sizes = []
        for old, new in pairs:
            is_same = (old == new) | (old.isnan() & new.isnan())
            if not tolerance:
                verdicts.append(is_same.all())
                continue
            dtype = torch.promote_types(new.dtype, torch.float32)
            old = old.to(dtype)
            parts = (new.to(dtype) - old).masked_fill_(is_same, 0), old.nan_to_num(0, 0, 0)
            sizes.append(torch.stack([torch.linalg.vector_norm(part).double() for part in parts]))
        if sizes:
            difference, size = torch.linalg.vector_norm(torch.stack(sizes), dim=0)
            verdicts.append(difference <= tolerance * size)
    return fetch(torch.stack(verdicts).all())

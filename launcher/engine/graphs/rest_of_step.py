"""The gradients' norms and the update as graphs. Beside a replayed pass, the host's work for them is the whole gap."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch

from launcher.engine.graphs import cuda
from launcher.engine.graphs.job import JobGraphs
from launcher.engine.graphs.reasons import reason_of
from launcher.engine.metrics import as_vector
from launcher.optim.managed import ManagedOptimizer
from launcher.parallel.norms import Norms
from launcher.parallel.reducers.base import Gradients
from launcher.parallel.replicated.optimizer import ReplicatedOptimizer

T = TypeVar("T")

_MAX_NORM_GRAPHS = 16
_STEPS_BEFORE_CAPTURE = 2  # in a row with the same update


class RestOfStep:
    """For steps whose summed gradients stay in the same memory. Each graph here has a pool of its own."""

    def __init__(
        self, optimizer: ManagedOptimizer, parallel: ReplicatedOptimizer, job: JobGraphs, device: torch.device
    ) -> None:
        self._optimizer, self._parallel, self._job, self._device = optimizer, parallel, job, device
        self._norms: dict[Hashable, tuple[cuda.Graph, Norms] | None] = {}  # by the parameters that have a gradient
        self._updates: dict[bool, cuda.Graph] = {}  # by whether the kernels unscale
        self._update_key: Any = None
        self._same_updates = 0

    def free(self) -> None:
        for graph, _ in filter(None, self._norms.values()):
            graph.reset()
        self._norms = {}
        self.forget_update()

    def forget_update(self) -> None:
        """The optimizer's tensors or their `.grad` may have changed."""
        for graph in self._updates.values():
            graph.reset()
        self._updates, self._update_key, self._same_updates = {}, None, 0

    def norms(self, gradients: Gradients, used: list[bool]) -> Norms:
        def joined() -> Norms:
            norms = self._parallel.local_norms(gradients)
            return Norms(norms.indices, [as_vector(norms.values, self._device)])

        key = bytes(used)
        if key not in self._norms:  # The first time is eager, as it loads the kernels.
            self._norms |= {key: None} if len(self._norms) < _MAX_NORM_GRAPHS else {}
        elif captured := self._norms[key] or self._capture(joined):
            self._norms[key] = captured
            captured[0].replay()
            return captured[1]
        return joined()

    def update(self, factor: float, used: Sequence[bool], closure: Callable[[], float], python_calls: int) -> None:
        """A graph has the optimizer's numbers in it, so it serves only while those stay, as without a schedule."""
        optimizer, parallel = self._optimizer, self._parallel
        groups = optimizer.optimizer.param_groups
        # Only kernels were called last time, so none of these numbers is a tensor, unless Python code has run since.
        key = parallel.calls_kernels and (python_calls, bytes(used), [group | {"params": None} for group in groups])
        if not key or key != self._update_key:
            self.forget_update()
        self._update_key, self._same_updates = key, self._same_updates + 1
        if self._same_updates <= _STEPS_BEFORE_CAPTURE:
            parallel.set_gradients(factor, used)
            return optimizer.update(closure)
        scaled = parallel.scale_gradients(factor, used)

        def change_weights() -> None:
            parallel.give_gradients(scaled, used)  # `.grad` may be a copy, which each replay must make anew.
            optimizer.change_weights(closure)

        graph = self._updates.get(parallel.unscales_in_step)
        if graph is None and (captured := self._capture(change_weights)):
            graph = self._updates[parallel.unscales_in_step] = captured[0]
        graph.replay() if graph else change_weights()
        optimizer.after_update()

    def _capture(self, function: Callable[[], T]) -> tuple[cuda.Graph, T] | None:
        try:
            with cuda.capturing(self._device, cuda.new_pool()) as graph:
                return graph, function()
        except RuntimeError as error:
            self._job.stay_eager(reason_of(error))
            return None

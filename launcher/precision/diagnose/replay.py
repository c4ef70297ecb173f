"""Running a step's micro-batches again, at the same or another precision, on all ranks together."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from launcher.config.amp import AMPConfig
from launcher.precision.casting import Observer
from launcher.precision.diagnose.isolation import isolated
from launcher.precision.diagnose.recorder import OpRecord, Origin, Recorder
from launcher.precision.levels import Precision
from launcher.structure import is_dtensor

Run = Callable[[], torch.Tensor]
# An op in a module: the module's name as `OpRecord` has it, and the op's.
Site = tuple[str | None, str]


@dataclass(frozen=True)
class Pass:
    """One micro-batch. `run` computes its loss, the same each time. The step multiplies that by `weight`."""

    run: Run
    weight: float = 1.0


@dataclass(frozen=True)
class Overflow:
    """A replay in which the loss or a gradient was not finite. `calls` counts its forward ops in the low dtype."""

    origin: Origin
    loss_is_finite: bool
    calls: Counter[Site]


class ReplayFailed(Exception):
    """Raised on all ranks if a replay raised on any, for example for lack of memory."""


class StepReplay:
    """Replays one step. `passes` has one entry per micro-step, which is None where this rank was idle.

    All ranks must make the same calls, and get the same results. They run each micro-step together, so a model with
    collectives works too. `gather` returns the values of all ranks. For a sharded model, `around_pass` goes around each
    pass, and gives a list that it fills with the gradients that are not finite.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        precision: Precision,
        passes: Sequence[Pass | None],
        gather: Callable[[Any], list[Any]] = lambda value: [value],
        around_pass: Callable[[Precision], AbstractContextManager[list[torch.Tensor]]] = lambda _: nullcontext([]),
    ) -> None:
        self._around_pass = around_pass
        self._sharded_gradients: list[torch.Tensor] = []
        self.model, self.precision = model, precision
        self._passes, self._gather = list(passes), gather

    def overflow(self, scale: float, amp: AMPConfig | None = None) -> Overflow | None:
        """An overflow anywhere in the step, at this loss scale. `amp` replaces the run's own settings."""
        # The forward passes come first, because they cost less, and no loss scale prevents an overflow there.
        for backward_scale in (None, scale):
            for place, each in enumerate(self._passes):
                # Recording is slow, so it is done only where something overflows.
                if not any(self._on_all_ranks(each, amp, partial(self._overflows, backward_scale))):
                    continue
                origins = self._on_all_ranks(each, amp, partial(self._find_origin, backward_scale))
                if found := [one for one in origins if one]:
                    # The next trial most likely fails on this micro-step too.
                    self._passes.insert(0, self._passes.pop(place))
                    return min(found, key=lambda one: one.origin.backward)
        return None

    def peaks(self, amp: AMPConfig) -> dict[Site, float]:
        """The largest result of each op in the step's forward passes, as a fraction of its dtype's range."""
        peaks: dict[Site, float] = {}
        for each in self._passes:
            for records in self._on_all_ranks(each, amp, self._record):
                for record in records:
                    site = record.module, record.op
                    peaks[site] = max(peaks.get(site, 0.0), record.largest / record.limit)
        return peaks

    def _on_all_ranks(
        self, each: Pass | None, amp: AMPConfig | None, function: Callable[[Precision, Pass], Any]
    ) -> list[Any]:
        """The results of the ranks that are not idle."""
        results, failure = [], ""
        if each is not None:
            try:
                with self._prepared(amp) as precision:
                    results.append(function(precision, each))
            except Exception as error:  # A diagnosis must never end a run that could go on.
                failure = f"{type(error).__name__}: {error}".splitlines()[0]
        gathered = self._gather((results, failure))
        if failures := [text for _, text in gathered if text]:
            raise ReplayFailed(failures[0])
        return [result for results, _ in gathered for result in results]

    @contextmanager
    def _prepared(self, amp: AMPConfig | None) -> Iterator[Precision]:
        device = self.precision.device
        with isolated(self.model, device, widen=amp is not None), torch.enable_grad(), ExitStack() as stack:
            precision = self.precision
            if amp is not None:
                precision = stack.enter_context(closing(Precision(amp, device)))
                precision.apply(self.model)
            self._sharded_gradients = stack.enter_context(self._around_pass(precision))
            yield precision

    def _overflows(self, scale: float | None, precision: Precision, each: Pass) -> bool:
        return bool(_nonfinite(self._results(scale, precision, each)))

    def _find_origin(self, scale: float | None, precision: Precision, each: Pass) -> Overflow | None:
        recorder = Recorder(self.model, precision)
        with recorder.watching():
            results = self._results(scale, precision, each, recorder.observe)
        if not (found := _nonfinite(results)):
            return None
        low = (record for record in recorder.records if record.dtypes_out[0] == precision.dtype_name)
        calls = Counter((each.module, each.op) for each in low if each.op != "to" and "Backward" not in each.op)
        return Overflow(min(map(recorder.origin, found), key=lambda origin: origin.order), scale is not None, calls)

    def _results(
        self, scale: float | None, precision: Precision, each: Pass, observer: Observer | None = None
    ) -> list[torch.Tensor]:
        """The loss and the gradients. Without a `scale`, there is no backward pass."""
        with precision.forward(observer):
            loss = each.run()
        if scale is not None and loss.requires_grad:
            (loss.float() * (scale * each.weight)).backward()
        gradients = (p.grad for p in self.model.parameters() if p.grad is not None and not is_dtensor(p))
        return [loss, *self._sharded_gradients, *(g.coalesce().values() if g.is_sparse else g for g in gradients)]

    def _record(self, precision: Precision, each: Pass) -> list[OpRecord]:
        return record_ops(self.model, precision, each.run)


def _nonfinite(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if not tensor.isfinite().all()]


def record_ops(model: torch.nn.Module, precision: Precision, run: Run) -> list[OpRecord]:
    recorder = Recorder(model, precision)
    with recorder.watching(), precision.forward(recorder.observe):
        run()
    return recorder.records

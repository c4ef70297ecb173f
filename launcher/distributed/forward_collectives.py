"""A forward pass that calls collectives itself needs every rank. An idle rank must be an error, and not a hang."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, TypeVar

import torch

from launcher.distributed.context import Context
from launcher.distributed.slots import seeming_to_be, too_few_workers
from launcher.errors import Refusal, TrainingError
from launcher.torch_private import call_below_backend_select, collectives_so_far, dispatcher_ops, unregister

T = TypeVar("T")

_IS_ALLOWED = ContextVar("is_allowed", default=False)


class ForwardCollectives:
    """Notices the collectives in a model's forward pass. `seen` says whether there has been one in training.

    Once there has, an idle rank knows that the others will wait for it. Before that it cannot know. So the ranks tell
    each other who is idle in the first micro-step, and if any is, a collective raises an error.
    """

    def __init__(self, model: torch.nn.Module, context: Context) -> None:
        self._context = context
        self._syncs_batchnorm = any(isinstance(module, torch.nn.SyncBatchNorm) for module in model.modules())
        self.seen = context.size > 1 and self._syncs_batchnorm
        self._checked_phases: set[str] = set()

    @contextmanager
    def micro_step(self, phase: str, step: int, is_idle: bool) -> Iterator[None]:
        """Goes around the forward pass of a training micro-step, on all ranks."""
        context = self._context
        if is_idle and self.seen:
            raise TrainingError(self._describe_step(step, context.rank))
        if context.slots > context.size:
            with self._without_collectives(phase, is_idle):
                yield
            return
        if context.size == 1 or self.seen:
            yield
            return
        idle = []
        if phase not in self._checked_phases:
            idle = [rank for rank, flag in enumerate(context.gather(is_idle)) if flag]
            if len(idle) < context.size:
                self._checked_phases.add(phase)
        before = collectives_so_far()
        with self.forbidden(self._describe_step(step, idle[0])) if idle else nullcontext():
            yield
        self.seen = collectives_so_far() != before

    @contextmanager
    def _without_collectives(self, phase: str, is_idle: bool) -> Iterator[None]:
        """With fewer workers than slots, a collective would see only some of the slots' micro-batches."""
        context, before = self._context, collectives_so_far()
        refusal = partial(too_few_workers, "the forward pass calls a collective", context.slots, context.size)
        with ExitStack() as stack:
            if not is_idle and phase not in self._checked_phases:
                self._checked_phases.add(phase)
                stack.enter_context(self.forbidden(refusal()))
            stack.enter_context(self.as_in_a_pass())
            yield
        if collectives_so_far() != before:
            raise refusal()

    def as_in_a_pass(self) -> AbstractContextManager[None]:
        """Inside, the user's code sees the world size that it sees in `micro_step`."""
        context = self._context
        return seeming_to_be(0, context.slots) if context.slots > context.size == 1 else nullcontext()

    def _describe_step(self, step: int, rank: int) -> str:
        who = "synchronised BatchNorm" if self._syncs_batchnorm else "the forward pass calls a collective, which"
        return (
            f"Step {step} leaves slot {rank} idle, and {who} needs all slots.\n  Use drop_last=true, and a batch size "
            "that gives every slot the same number of micro-batches with items."
        )

    def for_validation(self, micro_batches: Iterable[T]) -> Generator[T, None, None]:
        """Yields this rank's micro-batches until a stop signal. The caller must close the iterator.

        As long as each one has collectives, the ranks tell each other whether they have another.
        """
        context, remaining = self._context, iter(micro_batches)
        while context.size > 1:
            micro = next(remaining, None)
            ranks = context.gather((micro is None, context.heartbeat.stop_signal))
            if micro is None or any(stop_signal for _, stop_signal in ranks):
                return
            idle, before = [rank for rank, (is_idle, _) in enumerate(ranks) if is_idle], collectives_so_far()
            with self.forbidden(_describe_validation(idle[0])) if idle else nullcontext():
                yield micro
            if collectives_so_far() == before:
                break
        for micro in remaining:
            if context.heartbeat.stop_signal:
                return
            yield micro

    @staticmethod
    @contextmanager
    def forbidden(error: str | Refusal) -> Iterator[None]:
        """Inside, a collective raises the refusal, or a `TrainingError`. Other ops run exactly as they do outside."""

        def refuse(name: str, *args: Any, **kwargs: Any) -> Any:
            if not _IS_ALLOWED.get():
                raise TrainingError(error) if isinstance(error, str) else error
            op, _, overload = name.partition(".")
            return call_below_backend_select(
                getattr(getattr(torch.ops.c10d, op), overload or "default"), *args, **kwargs
            )

        library = torch.library.Library("c10d", "IMPL")
        try:
            for name in _collective_ops():
                library.impl(name, partial(refuse, name), "BackendSelect", with_keyset=True)
            yield
        finally:
            unregister(library)


@contextmanager
def always_allowed() -> Iterator[None]:
    """For the collectives of a sharded model, which idle ranks do join. `forbidden` lets them through."""
    token = _IS_ALLOWED.set(True)
    try:
        yield
    finally:
        _IS_ALLOWED.reset(token)


@cache
def _collective_ops() -> list[str]:
    names = [name.removeprefix("c10d::") for name in dispatcher_ops() if name.startswith("c10d::")]
    return [name for name in names if name != "check_for_nan"]


def _describe_validation(rank: int) -> str:
    return (
        f"The validation leaves slot {rank} idle, and the forward pass calls a collective, which needs all slots.\n"
        "  Call it only if model.training. Or use a validation set that gives every slot the same number of "
        "micro-batches."
    )

"""The failed worker's part: noticing that a kernel has failed, and packing the micro-batches that it may belong to."""

import gc
import pickle
import traceback
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import cast

import torch

from launcher.api.progress import current_run
from launcher.data.batches import Batch, MicroBatch, StepData
from launcher.distributed import accelerator
from launcher.engine.batch_loss.functions import BatchLoss
from launcher.engine.engine import Engine
from launcher.launch.exit_status import ExitStatus
from launcher.structure import copy_batch
from launcher.tracebacks import FAILED_KERNEL

ADVICE = "  To find the line, run again with cuda_graphs=false and the variable CUDA_LAUNCH_BLOCKING=1."

# Freeing a pinned tensor calls CUDA. After a failed kernel that aborts the process, so the error's frames are kept.
_kept: list[BaseException] = []


@dataclass(frozen=True)
class Suspects:
    """What a rank had launched when its GPU failed. The data are those of a training step, or of a validation."""

    rank: int
    gpu: int
    step: int
    epoch: int
    where: str  # such as "step 7"
    packed_data: bytes  # Only a process that has imported the recipe can unpack them.

    def data(self) -> StepData | list[MicroBatch]:
        return pickle.loads(self.packed_data)


def failed_kernel(error: BaseException) -> str | None:
    """CUDA's message, if a kernel has failed. `error` may only follow from it, as one of cuBLAS does."""
    text, engine = "".join(traceback.format_exception(error)), cast(Engine | None, current_run().engine())
    if engine and accelerator.is_gpu(engine.context.device):
        try:
            accelerator.record_event(engine.context.device).query()
        except RuntimeError as answer:
            text += str(answer)
    return found[0] if (found := FAILED_KERNEL.search(text)) else None


def with_suspects(exit_status: ExitStatus, error: BaseException) -> ExitStatus:
    """After a failed kernel, the traceback is of no use. The micro-batches that may be at fault take its place."""
    run = current_run()
    engine = cast(Engine | None, run.engine())
    if (engine and not accelerator.is_gpu(engine.context.device)) or not (message := failed_kernel(error)):
        return exit_status
    _kept.append(error)
    gc.disable()
    step = run.data if hasattr(run, "data") and run.data.number > run.position.steps else None
    if not (engine and (step or engine.runner.unconfirmed)):
        return replace(exit_status, error=f"{exit_status.error}\n  A GPU reports such an error late.\n{ADVICE}")
    # An adapter's validation has batches of its own kind, and is repeated as a whole.
    micro_batches = [each for each in engine.runner.unconfirmed if isinstance(each, MicroBatch)]
    micro_batches += step.local_micro_batches() if step else ()
    number, epoch = (step.number, step.epoch) if step else (run.step, run.epoch)
    where = f"step {number}" if step else f"the {'validation' if engine.phases else 'evaluation'} of step {number}"
    lines = [f"Rank {run.rank} failed:", f"{type(error).__name__}: {message}"]
    ending = ", which had these micro-batches:" if micro_batches else "."
    lines.append(f"  A GPU reports such an error late. It did so in {where}{ending}")
    lines += [f"  - {micro.examples}" for micro in micro_batches]
    if any(isinstance(phase.loss, BatchLoss) for phase in engine.phases.values()) and engine.context.size > 1:
        lines.append("  - the rows that batch_loss() gets from the other ranks, which cannot be repeated")
    failure = replace(ExitStatus.failure("error", "\n".join([*lines, ADVICE])), time=exit_status.time)
    if engine.phases:  # The repeat builds the job for training.
        with suppress(Exception):  # A batch may be of a class that cannot be pickled.
            copies = list(map(_own_copy, micro_batches))
            data = pickle.dumps(_own_step(step, copies) if step else copies)
            suspects = Suspects(run.rank, engine.context.device.index or 0, number, epoch, where, data)
            return replace(failure, suspects=suspects, can_repeat=True)
    return failure


def _own_step(step: StepData, micro_batches: list[MicroBatch]) -> StepData:
    """The step as if this rank were alone."""
    count, examples = (
        sum(each.count for each in micro_batches),
        sum(len(each.examples.numbers) for each in micro_batches),
    )
    return replace(step, batches=[Batch([*micro_batches], count, examples, step.epoch)])


def _own_copy(micro: MicroBatch) -> MicroBatch:
    """A view would be pickled with all of its base, which may be the whole dataset."""
    return replace(micro, batch=copy_batch(micro.batch, torch.device("cpu")))

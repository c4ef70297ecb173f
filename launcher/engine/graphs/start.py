"""Turning graphs on for an engine, if its settings allow them."""

import sys
from contextlib import ExitStack
from typing import Any

import torch

from launcher.engine.batch_loss.functions import BatchLoss
from launcher.engine.engine import Engine
from launcher.engine.graphs import cuda
from launcher.engine.graphs.job import JobGraphs
from launcher.engine.graphs.reasons import Reason
from launcher.engine.graphs.stages import GraphStages
from launcher.engine.graphs.watch import ProgressUse
from launcher.model.users_code import count_as_users
from launcher.parallel.reducers.sparse import SparseReducer


def start_graphs(engine: Engine, recipe: Any, progress: ProgressUse, stack: ExitStack) -> JobGraphs:
    """From now on the engine's phases use graphs where they can."""
    if (package := type(recipe).__module__.partition(".")[0]) not in ("launcher", "__main__"):
        count_as_users(package)
    losses = {f"the loss of {name}": phase.loss for name, phase in engine.phases.items()}
    job = JobGraphs({"recipe": recipe, "model": engine.model, **losses}, progress, engine.context)
    if reason := _unsuitable_setting(engine):
        job.stay_eager(reason)
        return job
    stack.callback(job.close)
    _keep_attention_without_mask(stack)
    for phase in engine.phases.values():
        phase.stages = GraphStages(job, phase, engine.context.device)
    return job


def _keep_attention_without_mask(stack: ExitStack) -> None:
    """In a capture, Transformers 5.17 builds a dense mask even if it has no padding mask to look at.

    That means a slower attention kernel than in an eager pass, which also draws another dropout.
    """
    masking = sys.modules.get("transformers.masking_utils")
    if masking is None or (is_tracing := vars(masking).get("is_tracing")) is None:
        return

    def cannot_look_at(tensor: Any = None) -> bool:
        if tensor is None and not torch.compiler.is_compiling() and cuda.is_capturing():
            return False
        return is_tracing(tensor)

    vars(masking).update(is_tracing=cannot_look_at)
    stack.callback(vars(masking).update, is_tracing=is_tracing)


def _unsuitable_setting(engine: Engine) -> Reason | None:
    if engine.sharded:
        return Reason("shard_model calls collectives in each pass")
    if engine.settings.shrink_on_out_of_memory:
        return Reason("micro_batch_size=auto takes the memory that graphs need", "Give micro_batch_size a number.")
    for phase in engine.phases.values():
        parallel = phase.optimizer.parallel
        if isinstance(phase.loss, BatchLoss):
            return Reason("batch_loss needs the results of all passes before any backward pass")
        if isinstance(parallel.reducer, SparseReducer):
            return Reason("an embedding has sparse gradients", "Use sparse=False in it.")
        if parallel.sums_16_bits:
            return Reason("it trains 16-bit weights without fp32 copies", "Use fp32 weights, with amp.level=O1 or O2.")
        if any(parameter.device != engine.context.device for parameter in parallel.parameters):
            return Reason("it trains a parameter that is not on the GPU")
    return None


def summary_of(job: JobGraphs | None, passes: int) -> dict[str, Any]:
    """`passes` counts all of this rank's training passes."""
    replayed, reason = (job.replayed, job.reason or (None if job.replayed else job.last_miss)) if job else (0, None)
    return {"replayed": replayed, "eager": passes - replayed, "reason": reason and str(reason)}

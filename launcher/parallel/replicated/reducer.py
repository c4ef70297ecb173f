"""Building the reducer of one optimizer on a replicated model."""

from collections.abc import Collection, Sequence

import torch

from launcher.distributed.context import Context
from launcher.distributed.forward_collectives import ForwardCollectives
from launcher.parallel.reducers.base import GradientReducer, LocalReducer
from launcher.parallel.reducers.buckets import BucketPlan, BucketReducer, plan_buckets
from launcher.parallel.reducers.choice import ReducerKind
from launcher.parallel.reducers.ddp import DdpReducer
from launcher.parallel.reducers.flat import FlatReducer
from launcher.parallel.settings import ParallelSettings
from launcher.parallel.slices import Shard
from launcher.precision.levels import TORCH_DTYPES


def build_dense_reducer(
    kind: ReducerKind,
    model: torch.nn.Module,
    parameters: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    *,
    left_out: Collection[int],
    shard: Shard,
    updates_only_shard: bool,
    collectives: ForwardCollectives,
    settings: ParallelSettings,
    context: Context,
) -> GradientReducer:
    """`left_out` are the indices of the tables whose gradients are summed as rows. Each becomes an empty tensor."""
    parameters, weights = list(parameters), list(weights)
    for index in left_out:
        parameters[index] = weights[index] = torch.empty(0, device=context.device)
    if kind == "local":
        return LocalReducer(parameters)
    if kind == "flat":
        return FlatReducer(parameters, weights, shard, context, settings.ordered, updates_only_shard)
    places = {id(parameter): place for place, parameter in enumerate(model.parameters())}
    order = sorted(range(len(parameters)), key=lambda index: places.get(id(parameters[index]), -1))
    if kind == "buckets":
        plan = plan_buckets(parameters, order, settings.bucket_mb * 2**20)
    else:
        ddp = DdpReducer(parameters, order, context, settings.bucket_mb, settings.compression)
        if kind == "ddp":
            return ddp
        plan = BucketPlan(ddp.bucket_indices(), True, TORCH_DTYPES.get(settings.compression or ""))
        ddp.close()
        del ddp
    # The model's own collectives must come in the same order on all ranks, so no bucket may come between them.
    return BucketReducer(parameters, weights, plan, context, must_wait=lambda: collectives.seen)

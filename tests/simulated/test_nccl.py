"""Collectives on simulated GPUs give NCCL's results and make NCCL's refusals."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.simulated


@pytest.fixture
def nccl():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("collective", "words"),
    [
        (lambda x: dist.all_reduce(x.cpu()), "No backend type associated with device type cpu"),
        (lambda x: dist.all_reduce(x[::2]), "must be contiguous"),
        (lambda x: dist.broadcast(x.short(), 0), "not supported for NCCL"),
        (lambda x: dist.all_reduce(x.long(), dist.ReduceOp.BOR), "Cannot use ReduceOp.BOR with NCCL"),
        (lambda x: dist.all_gather([x.cpu()], x), "Tensors must be CUDA and dense"),
    ],
)
def test_what_nccl_refuses_is_an_error(nccl, collective, words):
    with pytest.raises((RuntimeError, ValueError, TypeError), match=words):
        collective(torch.ones(4, device="cuda"))


SCRIPT = """
import os, sys, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard

rank = int(os.environ["RANK"])
if "forget" not in sys.argv:
    torch.cuda.set_device(rank)
dist.init_process_group("nccl")
mine = torch.full((2,), rank + 1.0, device="cuda")
dist.all_reduce(mean := mine.clone(), dist.ReduceOp.AVG)
dist.all_gather_into_tensor(rows := mine.new_empty(1, 4), mine)
dist.reduce_scatter_tensor(part := mine.new_empty(1), mine)
dist.all_gather_object(names := [None, None], f"rank {rank}")
dist.send(mine, 1) if rank == 0 else dist.recv(mine, 0)
assert (mean.tolist(), rows.tolist(), part.item(), mine.tolist()) == ([1.5] * 2, [[1, 1, 2, 2]], 3, [1, 1])
assert names == ["rank 0", "rank 1"] and torch.cuda.device_count() == 2

for wrap in (torch.nn.parallel.DistributedDataParallel, fully_shard):
    model = wrap(layer := torch.nn.Linear(1, 2, bias=False).cuda())
    model(torch.full((1, 1), rank + 1.0, device="cuda")).sum().backward()
    gradient = layer.weight.grad
    assert (gradient.full_tensor() if wrap is fully_shard else gradient).tolist() == [[1.5], [1.5]]
dist.barrier()
dist.destroy_process_group()
"""


def test_a_plain_nccl_script_with_ddp_and_fsdp(train):
    Path("ddp.py").write_text(SCRIPT)
    assert train("script=ddp.py", device="simulated").summary["device"] == "simulated"


def test_a_script_that_forgets_set_device_fails_as_under_nccl(run):
    Path("ddp.py").write_text(SCRIPT)
    assert "Duplicate GPU detected" in run("script=ddp.py", device="simulated", script_args=["forget"]).error


SHARING = """
import os, torch, torch.distributed as dist

os.environ["NCCL_HOSTID"] = os.environ["RANK"]
dist.init_process_group("nccl")
dist.all_reduce(total := torch.ones(1, device="cuda:0"))
assert total.item() == 2
dist.destroy_process_group()
"""


def test_ranks_with_different_host_ids_may_share_a_gpu(train):
    Path("sharing.py").write_text(SHARING)
    assert train("script=sharing.py", device="simulated").summary["device"] == "simulated"

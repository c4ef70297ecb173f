"""`python -m launcher doctor`: what this machine has, and whether its slots can compute and talk."""

import os
import platform
import shutil
import sys
import tempfile
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from launcher.cli.options import Parser
from launcher.config.compose.composer import Request, compose
from launcher.errors import Refusal
from launcher.launch.cores import usable_cores
from launcher.launch.forkserver.client import ForkServers, shared_servers
from launcher.launch.job import Job
from launcher.launch.monitor import Result, versions
from launcher.launch.plan import Plan
from launcher.reporting.terminal import Silent, count


@dataclass(frozen=True)
class Devices:
    """A line of text for each device, and the reason why the GPUs cannot be used, if there is one."""

    rows: dict[str, str]
    gpus: int = 0
    refusal: Refusal | None = None


def main(arguments: list[str]) -> int:
    parser = Parser("doctor", "Shows versions, devices and dtypes, and tries a backward pass and an all-reduce.")
    parser.add_argument("--simulated", action="store_true", help="try simulated GPUs in the place of real ones")
    gpu = "simulated" if parser.parse_args(arguments).simulated else "cuda"
    _row("versions", ", ".join(f"{name} {number}" for name, number in versions().items()))
    _row("system", f"{platform.platform()}, {usable_cores()} usable cores")
    with shared_servers() as servers:
        devices = servers.for_device(gpu).call("launcher.cli.doctor:list_devices")
        for name, text in devices.rows.items():
            _row(name, text)
        if os.path.isdir("/dev/shm"):
            free = shutil.disk_usage("/dev/shm").free / 2**30
            _row("shared memory", f"{free:.2f} GiB free in /dev/shm, which NCCL and torch's DataLoader use")
        # One GPU cannot show that slots can talk, so two CPU slots are tried too.
        trials = [(gpu, min(devices.gpus, 2))] if devices.gpus else []
        trials += [("cpu", 2)] if devices.gpus < 2 else []
        codes = [_report(device, slots, _try(device, slots, servers)) for device, slots in trials]
    if devices.refusal:
        raise devices.refusal
    return max(codes)


def _row(name: str, text: str) -> None:
    print(f"{name:<14} {text}", flush=True)


def _try(device: str, slots: int, servers: ForkServers) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        settings = {"slots": slots, "device": device, "run_dir": folder, "report": False}
        config = compose(Request(layers=[settings | {"timeout": 60, "startup_timeout": 120}])).config
        with closing(Job(Plan(config, "launcher.cli.doctor:try_slot"), Silent())) as job:
            return job.run(servers)


def _report(device: str, slots: int, result: Result) -> int:
    where = count(slots, f"{device} slot")
    if result.status != "completed":
        _row("all-reduce", f"FAILED on {where}")
        print(result.error or "", file=sys.stderr)
        return result.exit_code
    backend = {"cpu": "gloo", "cuda": "NCCL", "simulated": "simulated NCCL"}[device]
    terms = " + ".join(str(rank + 1) for rank in range(slots))
    _row("backward pass", f"ok on {where}")
    _row("all-reduce", f"ok on {where} over {backend}: {terms} = {result.summary['sum']:g}")
    if slots > 1:
        _row("", f"ranks on this host {'can' if result.summary['shares_memory'] else 'cannot'} sum in shared memory")
    return 0


def list_devices(channel: Any, _: Any) -> None:
    """Runs in a child of the fork server, which has torch."""
    import torch

    from launcher.distributed import accelerator
    from launcher.precision.levels import native_dtypes

    def dtypes(device: torch.device, otherwise: str) -> str:
        native = native_dtypes(device)
        return ", ".join(f"{name} {'in hardware' if native[name] else otherwise.format(name)}" for name in native)

    capability = torch.backends.cpu.get_cpu_capability()
    rows = {"cpu": f"{capability}; {dtypes(torch.device('cpu'), 'through fp32 kernels, rounded to {}')}"}
    try:
        gpus = accelerator.count_gpus()
        for device in (accelerator.device_of("cuda", index) for index in range(gpus)):
            formats = dtypes(device, "refused")
            formats = formats.replace("in hardware", "simulated") if accelerator.is_simulated() else formats
            rows[str(device)] = (
                f"{accelerator.gpu_name(device)}, {accelerator.gpu_memory(device) / 2**30:.0f} GiB; {formats}"
            )
    except Refusal as error:
        channel.send(Devices(rows | {"cuda": "the GPU cannot be used; the reason is below"}, refusal=error))
        return
    if not gpus:
        rows["cuda"] = "no GPU is visible" if accelerator.is_built() else "no GPU: this build of torch has no CUDA"
    channel.send(Devices(rows, gpus))


def try_slot(recipe: Any, config: Any, context: Any) -> dict[str, Any]:
    """Runs in each worker. The gradient of rank r is r + 1, and the ranks add theirs up."""
    import torch
    import torch.distributed as dist

    weight = torch.ones(1, 1, device=context.device, requires_grad=True)
    (weight @ torch.full_like(weight, context.rank + 1.0)).sum().backward()
    assert weight.grad is not None
    with context.collective:
        dist.all_reduce(weight.grad)
    total, expected = weight.grad.item(), sum(range(1, context.size + 1))
    if total != expected or context.sum([context.rank + 1.0]) != [expected]:
        raise ArithmeticError(f"The sum over the ranks is {total}, and should be {expected}.")
    return {"sum": total, "shares_memory": context.shared_memory is not None}

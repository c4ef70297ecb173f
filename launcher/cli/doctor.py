"""`python -m launcher doctor`: what this machine has, and whether two slots can talk."""

import os
import platform
import shutil
import sys
import tempfile
from contextlib import closing
from typing import Any

from launcher.cli.options import Parser
from launcher.config.compose.composer import Request, compose
from launcher.launch.cores import usable_cores
from launcher.launch.forkserver.client import start_shared_server
from launcher.launch.job import Job
from launcher.launch.monitor import versions
from launcher.launch.plan import Plan
from launcher.runs.progress import Silent


def main(arguments: list[str]) -> int:
    Parser("doctor", "Shows versions, devices, dtypes and shared memory, and tries a 2-slot all-reduce.").parse_args(
        arguments
    )
    _row("versions", ", ".join(f"{name} {number}" for name, number in versions().items()))
    _row("system", f"{platform.platform()}, {usable_cores()} usable cores")
    with start_shared_server() as server, tempfile.TemporaryDirectory() as folder:
        devices, gpus = server.call("launcher.cli.doctor:list_devices")
        for name, text in devices.items():
            _row(name, text)
        if os.path.isdir("/dev/shm"):
            free = shutil.disk_usage("/dev/shm").free / 2**30
            _row("shared memory", f"{free:.2f} GiB free in /dev/shm, which loader.workers and NCCL use")
        device = "cuda" if gpus >= 2 else "cpu"
        settings = {
            "slots": 2,
            "device": device,
            "run_dir": folder,
            "report": False,
            "timeout": 60,
            "startup_timeout": 120,
        }
        plan = Plan(compose(Request(layers=[settings])).config, "launcher.cli.doctor:try_all_reduce")
        with closing(Job(plan, Silent())) as job:
            result = job.run(server)
    if result.status != "completed":
        _row("all-reduce", f"FAILED on 2 {device} slots")
        print(result.error or "", file=sys.stderr)
        return result.exit_code
    _row(
        "all-reduce",
        f"ok on 2 {device} slots over {'NCCL' if device == 'cuda' else 'gloo'}: 1 + 2 = {result.summary['sum']:g}",
    )
    _row("", f"ranks on this host {'can' if result.summary['shares_memory'] else 'cannot'} sum in shared memory")
    return 0


def _row(name: str, text: str) -> None:
    print(f"{name:<14} {text}", flush=True)


def list_devices(channel: Any, _: Any) -> None:
    import torch

    from launcher.precision.levels import native_dtypes

    def dtypes(device: torch.device, otherwise: dict[str, str]) -> str:
        return ", ".join(
            f"{name} {'in hardware' if has else otherwise[name]}" for name, has in native_dtypes(device).items()
        )

    emulated = {name: f"through fp32 kernels, rounded to {name}" for name in ("fp16", "bf16")}
    rows = {"cpu": f"{torch.backends.cpu.get_cpu_capability()}; {dtypes(torch.device('cpu'), emulated)}"}
    gpus = torch.cuda.device_count()
    for index in range(gpus):
        card = torch.cuda.get_device_properties(index)
        abilities = dtypes(torch.device("cuda", index), {"fp16": "refused", "bf16": "refused"})
        rows[f"cuda:{index}"] = f"{card.name}, {card.total_memory / 2**30:.0f} GiB; {abilities}"
    if not gpus:
        rows["cuda"] = (
            "no GPU is visible" if torch.backends.cuda.is_built() else "no GPU: this build of torch has no CUDA"
        )
    channel.send((rows, gpus))


def try_all_reduce(recipe: Any, config: Any, context: Any) -> dict[str, Any]:
    import torch
    import torch.distributed as dist

    value = torch.tensor([context.rank + 1.0], device=context.device)
    with context.collective:
        dist.all_reduce(value)
    if value.item() != 3 or context.sum([context.rank + 1.0]) != [3]:
        raise ArithmeticError(f"1 + 2 came to {value.item()}")
    return {"sum": value.item(), "shares_memory": context.shared_memory is not None}

"""`scripts/benchmark [PART...]` prints Markdown tables. Run it on an otherwise idle machine."""

import argparse
import platform
import signal
from importlib import metadata
from importlib.util import find_spec

from launcher.launch.cores import usable_cores
from scripts.bench import costs, gpu, host, quality, scaling
from scripts.bench.gpu_jobs import GPU_JOBS
from scripts.bench.lengths import lengths
from scripts.bench.measure import RECIPES, TOOLS
from scripts.bench.own_parts import own_parts
from scripts.bench.peers import peers
from scripts.bench.restart import restart
from scripts.bench.search import search
from scripts.bench.sharding import sharding
from scripts.bench.status import status
from scripts.bench.whole_step import batch_loss

PARTS = {
    part.__name__: part
    for part in (
        *(peers, costs.start, costs.sweep, costs.growth, costs.checkpoint, costs.lists, costs.reproducible),
        *(
            costs.report,
            status,
            own_parts,
            host.host,
            *scaling.PARTS,
            batch_loss,
            lengths,
            search,
            restart,
            sharding,
            quality.accuracy,
            quality.tolerances,
            gpu.gpu,
        ),
    )
}


def main() -> None:
    listing = "parts:\n" + "\n".join(f"  {name:<13} {part.__doc__}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser("scripts/benchmark", epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: peers; or all")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES)
    parser.add_argument("--slots", nargs="+", type=int)
    parser.add_argument("--dtypes", nargs="+", choices=["fp32", "bf16", "fp16"])
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=[tool for tool in TOOLS if "tuned" not in tool])
    parser.add_argument("--jobs", nargs="+", choices=GPU_JOBS, default=list(GPU_JOBS), help="for the part gpu")
    parser.add_argument("--columns", nargs="+", choices=gpu.COLUMNS, default=gpu.COLUMNS, help="for the part gpu")
    parser.add_argument("--device", choices=["cpu", "cuda", "simulated"], default="cpu")
    parser.add_argument("--batches", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seeds", type=int, default=10)
    flags = parser.parse_args()
    names = list(PARTS) if flags.parts == ["all"] else flags.parts or ["peers"]
    if unknown := [name for name in names if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}")
    if flags.device == "simulated" and "lightning" in flags.tools and max(flags.slots or [1]) > 1:
        parser.error("Lightning starts workers that have no simulated GPUs. Leave it out of --tools, or use --slots 1.")
    packages = filter(find_spec, ["torch", "accelerate", "lightning", "transformers", "peft"])
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in packages)
    print(f"{usable_cores()} cores, {platform.machine()}, Python {platform.python_version()}, {versions}")
    if flags.device == "simulated":
        print("The GPUs are simulated. These times were spent on the CPU, and say nothing about a real GPU.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the command being measured is ended too
    for name in names:
        print(f"\n{name}: {PARTS[name].__doc__}")
        PARTS[name](flags)


if __name__ == "__main__":
    main()

"""The command without a tool: it starts a run or a sweep, or prints what a flag such as `--cfg` asks for."""

import io
import sys
import time
from dataclasses import asdict, replace
from typing import Any

from hydra.types import RunMode
from omegaconf import OmegaConf

import launcher
from launcher.cli.options import Parser, compose_and_print_notes
from launcher.config.compose.composer import (
    Request,
    compose,
    hydra_errors,
    is_hydra_choice,
    open_files,
    parse_overrides,
)
from launcher.config.hydra.files import GROUPS
from launcher.config.secrets import shown_values, stored_values
from launcher.errors import Refusal, refusal

_USAGE = """\
python -m launcher slots=8 amp.level=O1                     train the default recipe, MNIST
python -m launcher recipe=my/net.py:Net recipe.width=64     train your own; also pkg.module:Class
python -m launcher script=train.py slots=4 -- --epochs 3    start your own loop, as torchrun would
python -m launcher -m slots=1,2 amp.level=O0,O1             sweep
python -m launcher evaluate|predict RUN --split test        run a trained model
python -m launcher check|compare|ops|calibrate|status|report|upload|doctor|new   the tools; each has --help
"""


def main(arguments: list[str]) -> int:
    parser = Parser("", "Distributed, mixed-precision PyTorch training.", add_help=False)
    parser.add_argument("--help", "-h", action="store_true", help="show this, with the groups and the config")
    parser.add_argument("--hydra-help", action="store_true", help="show Hydra's own groups and settings")
    parser.add_argument("--version", action="version", version=f"amp-launcher {launcher.__version__}")
    parser.add_argument("--multirun", "-m", action="store_true", help="sweep over comma-separated values")
    parser.add_argument("--run", "-r", action="store_true", help="run one job, which is the default")
    parser.add_argument("--cfg", "-c", choices=("job", "hydra", "all"), help="print the config and stop")
    parser.add_argument(
        "--resolve", action="store_true", help="has no effect: --cfg job always resolves interpolations"
    )
    parser.add_argument("--package", "-p", metavar="KEY", help="with --cfg, print only this section")
    parser.add_argument("--info", "-i", nargs="?", const="all", help="print the search path and the files in use")
    flags, request = parser.parse_job(arguments)
    if flags.help or flags.hydra_help:
        print(_USAGE, parser.format_help(), _groups(request, flags.hydra_help), sep="\n")
        print(_config_text(request, "hydra" if flags.hydra_help else "job", None, flags.multirun), end="")
        return 0
    if flags.cfg or flags.info:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # The output may become a config file.
        print(
            _config_text(request, flags.cfg, flags.package, flags.multirun) if flags.cfg else _sources(request), end=""
        )
        return 0
    if not flags.multirun and "hydra.mode=MULTIRUN" not in request.overrides:
        try:
            composed = compose_and_print_notes(request)
        except Refusal:
            if not request.cluster.local_rank:
                raise
            # Local rank 0 prints the same refusal. Wait, or torchrun kills it while it is still printing.
            time.sleep(1)
            return 2
        if not composed.multirun:
            # Imported here, so that a refusal is printed sooner.
            from launcher.launch.plan import Plan
            from launcher.launch.start import run_once

            result = run_once(Plan(composed.config), request.cluster, composed.callbacks())
            if result.error:
                print(f"\n{result.error}", file=sys.stderr)
            return result.exit_code

    from launcher.sweep.sweep import run_sweep

    return run_sweep(request)


def _groups(request: Request, of_hydra: bool) -> str:
    files, _ = open_files(request, parse_overrides(request.overrides))
    own = [group for group in files.list_groups("") if group != "hydra" and files.options(group)]
    groups = [f"hydra/{group}" for group in files.list_groups("hydra")] if of_hydra else dict.fromkeys([*GROUPS, *own])
    return "".join(["groups:\n", *(f"  {group}: {', '.join(files.options(group))}\n" for group in groups)])


def _config_text(request: Request, part: str, package: str | None, in_sweep: bool) -> str:
    tree: Any = {}
    if part != "job":
        overrides = parse_overrides(request.overrides)
        files, _ = open_files(request, overrides)
        with hydra_errors():
            node = files.hydra_node([str(o.input_line) for o in overrides if is_hydra_choice(files, o)], RunMode.RUN)
        tree |= shown_values(OmegaConf.to_container(node))  # type: ignore[arg-type]
    if part != "hydra":
        tree |= stored_values(asdict(compose(replace(request, in_sweep=in_sweep)).config))
    for name in package.split(".") if package and package != "_global_" else ():
        if not isinstance(tree, dict) or name not in tree:
            raise refusal(f"--package {package}", "The config has no such section.", "Leave it out to see them all.")
        tree = tree[name]
    if not isinstance(tree, dict):
        return f"{tree}\n"
    return OmegaConf.to_yaml(tree)


def _sources(request: Request) -> str:
    overrides = parse_overrides(request.overrides)
    files, plain = open_files(request, overrides)
    with hydra_errors():
        used = files.layers([str(o.input_line) for o in overrides if is_hydra_choice(files, o)])
    lines = ["search path:", *(f"  {source.path}" for source in files.get_sources() if source.path), "files:"]
    return "\n".join([*lines, *(f"  {name}" for name, _ in used), *(f"  {path}" for path in plain), ""])

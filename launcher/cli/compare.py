"""`python -m launcher compare`: whether variants of a job are the same run."""

import argparse
import math
import shlex
import sys
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

from launcher.cli.options import Parser, compose_and_print_notes
from launcher.config.compose.composer import Request
from launcher.config.tree.layers import without_derived_values
from launcher.errors import refusal
from launcher.launch.forkserver.client import ForkServers, shared_servers
from launcher.launch.plan import Plan
from launcher.lifetime import catching_stops, passing_on_ctrl_z
from launcher.redaction import hide_override
from launcher.reporting.terminal import Hardware, count, describe_job
from launcher.runs.folder import make_folder, new_folder
from launcher.runs.output import check_page

_DEFAULT_STEPS, _PLOT = 20, "drift.html"
_PROGRESS_SECONDS = 5.0


def main(arguments: list[str]) -> int:
    parser = Parser("compare", "Runs variants of a job in lockstep. The first is the baseline. Exits 1 if they differ.")
    parser.add_argument("--variant", action="append", default=[], metavar='"KEY=VALUE ..."', help="one job's overrides")
    parser.add_argument(
        "--steps", type=int, help=f"default: {_DEFAULT_STEPS}, or all if max_length is on the command line"
    )
    parser.add_argument("--keys", action="append", metavar="REGEX", help="compare only these of the state_dict")
    parser.add_argument("--outputs", action="store_true", help="compare the loss and the model's outputs too")
    parser.add_argument("--tolerance", type=float, help="the relative error allowed in one step; default: by dtype")
    parser.add_argument("--rtol", type=float, help="train independently, and compare weights element by element")
    parser.add_argument("--atol", type=float, help="the absolute tolerance for that")
    parser.add_argument("--concurrency", type=int, help="the maximum number of jobs that compute at once")
    parser.add_argument("--save", type=Path, metavar="DIR", help="keep the baseline's steps")
    parser.add_argument("--against", type=Path, metavar="DIR", help="take the baseline from a saved one")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="default: drift.html in run_dir, or under outputs/")
    flags, request = parser.parse_job(arguments)
    for name in ("steps", "concurrency", "tolerance", "rtol", "atol"):
        least, value = int(name in ("steps", "concurrency")), getattr(flags, name)
        if value is not None and not least <= value < math.inf:
            why = f"--{name} must be a finite number, {least} or more."
            raise refusal(f"--{name} {value}", why, f"For example, use --{name} {2 if least else 0.01}.")
    if len(flags.variant) < 2 and not (flags.save or flags.against):
        fix = 'Give two, as in --variant "slots=1" --variant "slots=8 amp.level=O1"; or --save or --against.'
        raise refusal(
            f"a comparison of {count(len(flags.variant), 'variant')}",
            "It needs a baseline and at least one other.",
            fix,
        )
    plans = _plans(flags.variant or [""], request)
    if asked := next(iter(plans.values())).config.run_dir:
        flags.plot = flags.plot or Path(asked, _PLOT)
    if flags.plot:
        check_page(flags.plot, "--plot")
    with (
        shared_servers() as servers,
        catching_stops(lambda number: sys.exit(128 + number)),
        passing_on_ctrl_z(servers.set_paused),
    ):
        return _compare(flags, request, plans, servers)


def _plans(variants: list[str], request: Request) -> dict[str, Plan]:
    plans: dict[str, Plan] = {}
    for variant in variants:
        try:
            own = shlex.split(variant)
        except ValueError as error:
            raise refusal(f"--variant {variant}", f"{error}.", "Quote it as on a command line.") from None
        name = f"[{' '.join(map(hide_override, variant.split())) or 'as given'}]"
        while name in plans:
            name += "'"
        plans[name] = Plan(compose_and_print_notes(replace(request, overrides=[*request.overrides, *own])).config)
    return plans


def _progress_printer(total: int | None) -> Callable[[int], None]:
    """Prints a line when the models are built, after the first step, and then every few seconds."""
    printed_at = 0.0

    def after_step(step: int) -> None:
        nonlocal printed_at
        if step <= 1 or time.monotonic() - printed_at >= _PROGRESS_SECONDS:
            printed_at = time.monotonic()
            done = f"Compared step {step}{f' of {total}' if total else ''}."
            print(done if step else "The models are built.", flush=True)

    return after_step


def _compare(flags: argparse.Namespace, request: Request, plans: dict[str, Plan], servers: ForkServers) -> int:
    # These import torch, which is slow, so they come after the checks of the command line.
    from launcher.compare.comparer import get_default_comparer
    from launcher.compare.comparison import CompareOptions, Comparison
    from launcher.compare.drift import write_plot
    from launcher.compare.saved import BaselineWriter, SavedBaseline
    from launcher.compare.tolerance import WHOLE

    against, writer = flags.against and SavedBaseline(flags.against), flags.save and BaselineWriter(flags.save)
    if against and not (flags.variant or request.overrides or request.config_name):
        plans = _plans([""], replace(request, layers=[without_derived_values(asdict(against.config))]))
    elementwise = flags.rtol is not None or flags.atol is not None
    has_length = any("max_length" in text for text in [*request.overrides, *flags.variant])
    options = CompareOptions(
        keys=flags.keys,
        compare_fn=get_default_comparer(flags.rtol or 0.0, flags.atol or 0.0) if elementwise else None,
        tolerance=flags.tolerance,
        max_steps=flags.steps or (against.steps if against else None if has_length else _DEFAULT_STEPS),
        gradients=not elementwise,
        outputs=flags.outputs,
        concurrency=flags.concurrency,
    )
    comparison = Comparison(plans, options, servers, against)
    for name, config in comparison.configs.items():
        print(f"{name}: {describe_job(config, hardware=comparison.hardware.get(name, Hardware()))}", flush=True)
    if comparison.chose_micro_batch_size:
        size = comparison.configs[comparison.baseline].micro_batch_size
        print(
            f"compare chose micro_batch_size={size}, so that all variants see the same micro-batches. "
            "Add it to your runs to get what is compared here.",
            flush=True,
        )
    with closing(comparison.mismatches(writer, _progress_printer(options.max_steps))) as mismatches:
        first_mismatches: dict[str, str] = {}
        for mismatch in mismatches:
            first_mismatches.setdefault(mismatch.variant, str(mismatch))
    if writer:
        writer.finish(comparison.baseline, comparison.configs[comparison.baseline])
        print(f"Saved {count(comparison.compared, 'step')} of {comparison.baseline} in {flags.save}.")
    verdict = list(comparison.notes)
    for name, drift in comparison.drifts.items():
        # The worst come first, so this is the worst whole-model error, or without one the worst tensor's.
        key, error = max(drift.largest().items(), key=lambda item: item[0].endswith(WHOLE), default=("", 0.0))
        largest = (
            f"the largest relative error is {error:.3g}, in {key}" if error else "there is no error beyond rounding"
        )
        limit = f" (tolerance {drift.tolerance:g})" if drift.tolerance else ""
        agrees = (
            f"{name} agrees with {comparison.baseline} over {count(comparison.compared, 'step')}: {largest}{limit}."
        )
        verdict.append(first_mismatches.get(name, agrees))
    if comparison.variants:
        plot = flags.plot or new_folder() / _PLOT
        make_folder(plot.parent)
        write_plot(plot, comparison.baseline, comparison.drifts, "\n".join(verdict))
        print(*verdict, f"Plot: {plot.absolute()}", sep="\n")
    return int(bool(first_mismatches))

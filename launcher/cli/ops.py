"""`python -m launcher ops`: which op runs in which dtype."""

import sys
from dataclasses import replace
from tempfile import TemporaryDirectory

from launcher.cli.ops_table import print_lists, print_trace
from launcher.cli.options import Parser, compose_and_print_notes
from launcher.config.schema import Config
from launcher.errors import Refusal, TrainingError, refusal
from launcher.launch.exit_status import ExitStatus
from launcher.launch.plan import Plan
from launcher.launch.simulation import install_simulator


def main(arguments: list[str]) -> int:
    parser = Parser("ops", "Runs one micro-batch and prints its ops by module, with their dtypes and magnitudes.")
    parser.add_argument("--all", action="store_true", help="print the four op lists instead")
    flags, request = parser.parse_job(arguments)
    config = compose_and_print_notes(request).config
    if flags.all:
        print_lists(config.amp)
        return 0
    if config.script:
        raise refusal(f"ops with script={config.script}", "A script has no loss that can be called.", "Use recipe=.")
    try:
        install_simulator(config.device)
        with TemporaryDirectory() as scratch:
            _trace(config, scratch)
    except (Refusal, TrainingError, BrokenPipeError):
        raise
    except Exception as error:
        print(ExitStatus.of(error, "The recipe").error, file=sys.stderr)
        return 1
    return 0


def _trace(config: Config, scratch: str) -> None:
    from launcher.distributed.context import open_context
    from launcher.launch.placement import place
    from launcher.launch.worker import check_recipe
    from launcher.training.build import build_engine
    from launcher.training.hooks.caller import HookCaller
    from launcher.training.overflow.replays import trace_ops

    # One slot's micro-batch is run, however many slots the job has.
    placed = place(replace(config, slots=1))
    config = replace(placed, slots=config.slots if config.slots != "auto" else 1, compile=False)
    recipe = check_recipe(Plan(config))
    recipe.prepare()
    engine, data = build_engine(recipe, config, open_context(config.device, None))
    # The loss may use what these hooks prepare.
    hooks = HookCaller(recipe, engine)
    hooks.view.folder = scratch
    hooks.call("on_start")
    hooks.view.step = 1
    hooks.call("before_step")
    micro = engine.made(data.train.first_micro_batch())
    if engine.precision.note:
        print(engine.precision.note)
    for name in engine.phases:
        which = f", phase {name}" if len(engine.phases) > 1 else ""
        print(f"One micro-batch on {config.device}, {engine.dtype_name} at {config.amp.level}{which}:")
        print_trace(trace_ops(engine, name, micro))

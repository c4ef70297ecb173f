"""`python -m launcher ops`: which op runs in which dtype."""

import sys
from dataclasses import replace
from functools import partial
from typing import Any

from launcher.cli.ops_table import print_lists, print_trace
from launcher.cli.options import Parser, compose_and_print_notes
from launcher.config.schema import Config
from launcher.errors import Refusal, TrainingError, refusal
from launcher.launch.exit_status import ExitStatus
from launcher.launch.plan import Plan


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
        _trace(config)
    except (Refusal, TrainingError, BrokenPipeError):
        raise
    except Exception as error:
        print(ExitStatus.of(error, "The recipe").error, file=sys.stderr)
        return 1
    return 0


def _trace(config: Config) -> None:
    from launcher.data.seeding import seed_generators
    from launcher.distributed.context import open_context
    from launcher.launch.elastic.agent import place
    from launcher.launch.worker import check_recipe
    from launcher.precision.diagnose.trace import trace
    from launcher.training.assembly import Assembly
    from launcher.training.metrics import call_loss

    # One slot's micro-batch is run, however many slots the job has.
    placed = place(replace(config, slots=1))
    config = replace(placed, slots=config.slots if config.slots != "auto" else 1, compile=False)
    recipe = check_recipe(Plan(config))
    recipe.prepare()
    job = Assembly(recipe, config, open_context(config.device, None))
    model, micro = job.replica.model, job.loader._sample()

    def run(loss: Any) -> Any:
        seed_generators(micro.seed, job.context.device)
        return call_loss(loss, model, micro.on(job.context.device))[0]

    for phase in job.phases:
        which = f", phase {phase.name}" if len(job.phases) > 1 else ""
        print(
            f"One micro-batch on {config.device}, {job.replica.rig.precision.dtype_name} at {config.amp.level}{which}:"
        )
        print_trace(trace(model, job.replica.rig.precision, partial(run, phase.loss)))

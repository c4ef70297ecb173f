"""`python -m launcher ops`: which op runs in which dtype."""

import sys
from tempfile import TemporaryDirectory

from launcher.cli.ops_table import print_lists, print_trace
from launcher.cli.options import Parser, compose_and_print_notes
from launcher.config.schema import Config
from launcher.errors import Refusal, TrainingError, refusal
from launcher.launch.exit_status import ExitStatus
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
    from launcher.calibrate.in_process import build_in_process, placed_for_one_process
    from launcher.checks.overflow.replays import trace_ops

    # One slot's micro-batch is run, however many slots the job has.
    config = placed_for_one_process(config)
    _, engine, data = build_in_process(config, scratch)
    micro = engine.made(data.train.first_micro_batch())
    if engine.precision.note:
        print(engine.precision.note)
    for name in engine.phases:
        which = f", phase {name}" if len(engine.phases) > 1 else ""
        print(f"One micro-batch on {config.device}, {engine.dtype_name} at {config.amp.level}{which}:")
        print_trace(trace_ops(engine, name, micro))

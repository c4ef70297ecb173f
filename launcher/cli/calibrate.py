"""`python -m launcher calibrate`: AMP settings that work for this model."""

import sys
import tempfile
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from launcher.cli.options import Parser, compose_and_print_notes
from launcher.config.amp import AMPConfig, casts
from launcher.config.schema import Config
from launcher.errors import Refusal, TrainingError, refusal
from launcher.launch.exit_status import ExitStatus
from launcher.launch.simulation import install_simulator
from launcher.runs.folder import writing
from launcher.runs.output import check_output, refusing_to_read, replacing_output

_MAX_BATCHES = 10_000


def main(arguments: list[str]) -> int:
    parser = Parser("calibrate", "Finds the modules to keep in fp32 and a loss scale, and checks them against fp32.")
    parser.add_argument("--batches", type=int, default=16, help="how many batches give the ranges (default: 16)")
    parser.add_argument("--out", metavar="FILE", help="write the settings to this YAML file, for config=")
    flags, request = parser.parse_job(arguments)
    if not 1 <= flags.batches <= _MAX_BATCHES:
        raise refusal(f"--batches {flags.batches}", f"It must be from 1 to {_MAX_BATCHES}.", "Leave it out for 16.")
    with refusing_to_read(flags.out):
        config = compose_and_print_notes(request).config
    _check(config)
    path = None if flags.out is None else check_output(flags.out, asdict(config))
    if not config.amp.enabled:
        print("AMP is off in this job, so it is calibrated for amp.level=O1.")
    amp = config.amp if config.amp.enabled else AMPConfig.default()
    try:
        return _calibrate(replace(config, amp=amp), config.amp, flags.batches, path)
    except (Refusal, TrainingError, BrokenPipeError):
        raise
    except Exception as error:
        print(ExitStatus.of(error, "The recipe").error, file=sys.stderr)
        return 1


def _check(config: Config) -> None:
    amp = config.amp
    if config.script:
        why = "A script has no loss that can be called."
        raise refusal(f"calibrate with script={config.script}", why, "Use recipe=.")
    if config.resume:
        fix = "For a run's trained weights, use config=RUN/config.yaml init_from=RUN."
        raise refusal("calibrate with resume", "It starts from the weights of build_model() or init_from.", fix)
    if amp.level == "O3":
        raise refusal("calibrate with amp.level=O3", "O3 keeps nothing in fp32.", "Use amp.level=O1 or amp.level=O2.")
    if amp.enabled and not casts(amp):
        why = "Nothing runs in a low dtype in that mode."
        raise refusal(f"calibrate with amp.precision_mode={amp.precision_mode}", why, "Leave the mode out.")
    if amp.fp8:
        fix = "Calibrate with amp.fp8=false, and then check float8 with `python -m launcher compare`."
        raise refusal("calibrate with amp.fp8=true", "It chooses only between fp32 and a 16-bit dtype.", fix)


def _calibrate(config: Config, configured: AMPConfig, batches: int, path: Path | None) -> int:
    install_simulator(config.device)
    from launcher.calibrate.job import calibrate_job
    from launcher.calibrate.result import as_file, describe

    with tempfile.TemporaryDirectory() as scratch, refusing_to_read(path):
        result = calibrate_job(config, batches, scratch, partial(print, flush=True))
    print(describe(result, configured))
    if path and result.works:
        with replacing_output(path) as temporary, writing(path):
            temporary.write_text(as_file(result.amp), encoding="utf-8")
        print(f"Wrote {path}. Use it with config={path.name if path.parent == Path.cwd() else path}.")
    return 0 if result.works else 1

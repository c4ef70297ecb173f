"""What a run shows while it trains: a bar on a terminal, and plain lines elsewhere."""

import os
import sys
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TextIO, cast

from launcher.config.amp import dtype_of, uses_fp8
from launcher.config.lightning import OF_THE_LOADER
from launcher.config.schema import Config
from launcher.config.targets import split_target
from launcher.redaction import redact
from launcher.reporting.follow import Follower
from launcher.reporting.limits import describe_rates
from launcher.runs.folder import Record
from launcher.runs.validation import metrics_of
from launcher.standard_streams import SafeStream, open_closed_streams

_LINE_SECONDS, _BAR_SECONDS = 5.0, 0.25


def count(number: int, noun: str) -> str:
    """Such as "1 slot" or "2,000 batches"."""
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"


def printable(name: str) -> str:
    """`name` with escapes such as \\x1b in place of the characters that a terminal would take as commands."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in name)


@dataclass(frozen=True)
class Hardware:
    """What a job has on this node, beyond what its config says. The default says nothing."""

    workers: int = 0
    gpus: int = 0
    tf32: tuple[str, ...] = ()  # the ops of an fp32 job that use TF32, unless the recipe changes that


_UNKNOWN = Hardware()


def describe_job(config: Config, world_size: int = 1, hardware: Hardware = _UNKNOWN) -> str:
    """The banner: the first line that a run prints."""
    slots, simulated = _describe_slots(config, hardware), config.device == "simulated"
    if config.script:
        return f"Running {Path(config.script).name} on {slots}{', simulated GPUs' if simulated else ''}."
    batch = f"effective batch {config.effective_batch}"
    if config.aggregation_frequency > 1:
        batch += f" ({config.aggregation_frequency} x {config.global_batch_size})"
    size = "auto" if config.micro_batch_size == "auto" else config.fixed_micro_batch_size(world_size)
    batch += f", micro-batch {f'of up to {config.micro_batch_tokens} tokens' if config.micro_batch_tokens else size}"
    if config.global_batch_size == OF_THE_LOADER:
        batch = "with the loader's batch size"
    return f"Training {split_target(config.recipe['_target_'])[1]} on {describe_hardware(config, hardware)}, {batch}."


def describe_hardware(config: Config, hardware: Hardware = _UNKNOWN) -> str:
    """Such as "2 slots, cuda, fp16 at O1"."""
    dtype = "fp8 with bf16" if uses_fp8(config.amp) else dtype_of(config.amp)
    device = "simulated GPUs" if config.device == "simulated" else config.device
    precision = f"{dtype} at {config.amp.precision_mode or config.amp.level}" if config.amp.enabled else dtype
    if hardware.tf32:
        precision += f" with TF32 {' and '.join(hardware.tf32)}"
    return f"{_describe_slots(config, hardware)}, {device}, {precision}"


def _describe_slots(config: Config, hardware: Hardware) -> str:
    slots = count(int(config.slots or 1), "slot")
    if 0 < hardware.gpus < int(config.slots or 1):
        slots += f" on {count(hardware.gpus, 'GPU')}"
        slots += f" ({hardware.workers} workers)" if hardware.workers > hardware.gpus else ""
    return slots + (f" per node, nodes={config.nodes}" if config.nodes != 1 else "")


def describe_missing_size(size: int) -> str:
    """The note for `reproducible=true` without a `micro_batch_size`. `size` is the default that the run has."""
    return (
        "reproducible=true gives the same bits on another slot count only with the same micro-batch size, and the "
        f"default size follows the slot count.\n  Add micro_batch_size={size} to get this run on any slots."
    )


def describe_metrics(record: Record) -> str:
    return ", ".join(f"{printable(name)} {_number(value)}" for name, value in metrics_of(record).items())


def _number(value: Any) -> str:
    return "n/a" if value is None else f"{value:.4g}"


class Silent:
    """A display that shows nothing, such as for a sweep's job. It collects the warnings."""

    def __init__(self) -> None:
        self.warnings: list[str] = []

    def line(self, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        self.warnings.append(text)

    def show(self, follower: Follower) -> None:
        pass

    def show_examples(self, record: Record, final: bool) -> None:
        pass

    def close(self) -> None:
        pass


class Display(Silent):
    """Shows a run's messages and progress to the user."""

    def __init__(self, out: TextIO | None = None, err: TextIO | None = None) -> None:
        super().__init__()
        open_closed_streams()
        self._out, self._err = SafeStream(out or sys.stdout), SafeStream(err or sys.stderr)
        self._on_terminal = self._out.isatty() and os.environ.get("TERM") != "dumb"
        self._bar: Any = None
        self._shown_at, self._shown_step = 0.0, 0

    def line(self, text: str) -> None:
        self._print(text, self._out)

    def warn(self, text: str) -> None:
        self._print(text, self._err)

    def _print(self, text: str, stream: SafeStream) -> None:
        text = redact(text)
        if self._bar and stream.isatty():
            self._bar.console.out(text, highlight=False)
        else:
            print(text, file=stream, flush=True)

    def show(self, follower: Follower) -> None:
        step, total = follower.step.get("step", 0), follower.start.get("total_steps")
        if step <= follower.start.get("step", 0) or step == self._shown_step or not (self._is_due() or step == total):
            return
        self._shown_step = step
        parts = [f"loss {_number(follower.step.get('loss'))}", f"scale {follower.step.get('loss_scale', 1):.8g}"]
        parts.append(f"skips {follower.skipped}")
        if seconds := follower.timing.get("seconds"):
            parts += describe_rates(follower.timing["examples"], follower.timing["items"], seconds)
            if total:
                parts.append(f"{timedelta(seconds=round((total - step) * seconds / follower.timing['steps']))} left")
        self._show_bar(f"step {step}/{total}" if total else f"step {step}", step, total, parts)

    def show_examples(self, record: Record, final: bool) -> None:
        """The progress of `evaluate` or `predict`: of the set `name`, `examples` of `total` are done in `seconds`."""
        done, total, seconds = record["examples"], record["total"], record["seconds"]
        if not (final or done == total or self._is_due()):
            return
        parts = [f"{done / seconds:,.0f} examples/s"] if done and seconds else []
        if done and total:
            parts.append(f"{timedelta(seconds=round(max(0, total - done) * seconds / done))} left")
        where = f"{printable(record['name'])} {done}{f'/{total}' if total else ''} examples"
        self._show_bar(where, done, total, parts)

    def _is_due(self) -> bool:
        return time.monotonic() - self._shown_at >= (_BAR_SECONDS if self._on_terminal else _LINE_SECONDS)

    def _show_bar(self, where: str, done: int, total: int | None, parts: list[str]) -> None:
        self._shown_at = time.monotonic()
        if not self._on_terminal:
            self.line("  ".join([where, *parts]))
            return
        self._bar = self._bar or self._start_bar()
        self._bar.update(self._bar.task_ids[0], description=where, completed=done, total=total, facts="  ".join(parts))
        self._bar.refresh()

    def _start_bar(self) -> Any:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        columns = TextColumn("{task.description}", markup=False), BarColumn(None), "{task.fields[facts]}"
        console = Console(file=cast(TextIO, self._out))
        bar = Progress(*columns, console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False)
        bar.add_task("", facts="")
        bar.start()
        console.show_cursor()  # After Ctrl-Z or a kill, the shell would have no cursor.
        return bar

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

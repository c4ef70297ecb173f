"""Watching a run from outside its loop: showing progress, feeding the logger, and writing the summary and report."""

import importlib
import platform
import shlex
import signal
import time
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import launcher
from launcher.config.amp import lowest_dtype
from launcher.config.compose.quoting import path_override
from launcher.config.schema import Config, show
from launcher.errors import Refusal, TrainingError
from launcher.launch.exit_status import ExitStatus, signal_name
from launcher.reporting.follow import Follower, LogReader
from launcher.reporting.limits import describe_limit, early_notes
from launcher.reporting.terminal import (
    Hardware,
    Silent,
    count,
    describe_job,
    describe_metrics,
    describe_missing_size,
    printable,
)
from launcher.runs import folder as files
from launcher.runs.checkpoints import list_checkpoints, newest_weights
from launcher.runs.loggers.forwarding import Loggers
from launcher.runs.ownership import FolderToken
from launcher.runs.validation import metrics_of, objective_in
from launcher.runs.weights import step_of_best
from launcher.storage.uploader import Uploader


@dataclass(frozen=True)
class Result:
    """How a job ended. `summary` is its `summary.json`."""

    status: str
    run_dir: Path
    summary: dict[str, Any] = field(repr=False)
    exit_code: int

    @property
    def validation(self) -> dict[str, Any] | None:
        """The last validation's record."""
        return self.summary.get("validation")

    @property
    def objective(self) -> float | None:
        return self.summary.get("objective")

    @property
    def best_step(self) -> int | None:
        """The step whose weights are in `best.safetensors`."""
        return self.summary.get("best_step")

    @property
    def error(self) -> str | None:
        return self.summary.get("error")

    def metrics(self, kind: str = "train") -> list[dict[str, Any]]:
        """The records of `metrics.jsonl` of one kind, "train" or "validation"."""
        from launcher.reporting.records import read_records

        return [record for record in read_records(self.run_dir / files.METRICS) if record.get("kind") == kind]

    def state_dict(self) -> dict[str, Any]:
        """The final weights, or those of the latest checkpoint if the run has not reached its end."""
        from safetensors.torch import load_file

        from launcher.checkpoint.weights import read_weights

        path = newest_weights(self.run_dir, print)
        return read_weights(path) if path.is_dir() else load_file(path)


class RunMonitor:
    """Follows a run through the files in its folder. Only the `owner` writes there; other nodes only read."""

    def __init__(
        self,
        config: Config,
        display: Silent,
        owner: bool,
        started: float,
        token: FolderToken | None = None,
        uploader: Uploader | None = None,
    ) -> None:
        self._token, self._uploader = token, uploader
        self.folder, self.config = Path(str(config.run_dir)), config
        self._display, self.is_owner, self._started = display, owner, started
        self._follower = Follower(self.folder)
        self._logs: dict[int, LogReader] = {}
        self._loggers: Loggers | None = None
        self._world_size = config.slots if isinstance(config.slots, int) else None
        self._topics_noted: set[str] = set()
        self.restarts, self._hardware = 0, Hardware()

    @property
    def has_started(self) -> bool:
        """Whether the workers have begun to train, as far as `update` has seen."""
        return bool(self._follower.start)

    def announce(self, config: Config, hardware: Hardware, world_size: int = 1) -> None:
        """Prints the banner. `config` has the device and the slots that were chosen on this machine."""
        self.config, self._hardware = config, hardware
        self._display.line(describe_job(config, world_size, hardware))
        if config.reproducible and not (config.micro_batch_size or config.micro_batch_tokens or config.script):
            self._display.warn(describe_missing_size(config.fixed_micro_batch_size(world_size)))

    def watch(self, ranks: list[int], world_size: int) -> None:
        """From now on, shows the new lines in the log of rank 0. For a script, it shows those of all ranks."""
        self._world_size = world_size
        if not self._find_folder():
            return
        for rank in ranks:
            if rank not in self._logs and (rank == 0 or self.config.script):
                self._logs[rank] = LogReader(files.log_path(self.folder, rank))
        if self.is_owner and self.config.script:
            (self.folder / files.SUMMARY).unlink(missing_ok=True)

    def _find_folder(self) -> bool:
        """Follows the folder if it was renamed. False if it no longer belongs to this run."""
        folder = self._token.find() if self._token else self.folder
        if folder and folder != self.folder:
            self._display.warn(f"The run folder was renamed. The run goes on in {folder}.")
            self.folder = folder
            self._follower.move_to(folder)
            for rank, log in self._logs.items():
                log.move_to(files.log_path(folder, rank))
        return folder is not None

    def update(self, final: bool = False) -> None:
        if not self._find_folder():
            return
        for log in self._logs.values():
            for line in log.lines(final):
                self._display.line(line)
        if self.is_owner and self.config.logger and not self.config.smoke:
            self._follower.update(self._show_record, self._log, partial(self._log, is_logged=True))
        else:
            self._follower.update(self._show_record)
        self._display.show(self._follower)
        for topic, note in () if final else early_notes(self._follower.time_spent, self.config):
            if topic not in self._topics_noted:
                self._topics_noted.add(topic)
                self._display.line(note)
        if self._uploader and self.has_started:
            self._uploader.start()

    def _log(self, record: files.Record, is_logged: bool = False) -> None:
        if self._loggers is None:
            self._loggers = Loggers(self.config.logger, self.folder, asdict(self.config), self._display.warn)
        self._loggers.log(record, is_logged)

    def _show_record(self, record: files.Record) -> None:
        if self.config.script:
            return  # It prints what it wants to show.
        tf32 = tuple(record.get("tf32", ())) if record["kind"] == "start" else self._hardware.tf32
        if tf32 != self._hardware.tf32 and not self.config.amp.enabled:
            self._hardware = replace(self._hardware, tf32=tf32)
            self._display.line(f"The recipe has set TF32 itself: {'on for ' + ' and '.join(tf32) if tf32 else 'off'}.")
        if record["kind"] == "validation":
            self._display.show(self._follower)
            self._display.line(f"validation at step {record['step']}: {describe_metrics(record)}")
        elif record["step"]:
            self._display.line(f"Resuming from step {record['step']} on {count(record['world_size'], 'slot')}.")

    def finish(self, exit_status: ExitStatus) -> Result:
        """Writes the summary and the report, and prints how the run ended."""
        self.update(final=True)
        self._display.close()
        if self.config.script:
            exit_status = self._with_reports(exit_status)
        summary = self._summary(exit_status)
        if self.is_owner and self._find_folder():
            try:
                files.write_json(self.folder / files.SUMMARY, summary)
                files.add_event(self.folder, "end", status=exit_status.status)
                if self.config.report:
                    importlib.import_module("launcher.reporting.page").write_report(
                        [self.folder], self.folder / files.REPORT
                    )
            except (Refusal, TrainingError) as error:
                self._display.warn(str(error).removeprefix("Cannot start: "))
        if self._loggers:
            self._loggers.close("stopped" if exit_status.status == "pruned" else exit_status.status)
        self._print_result(exit_status, summary)
        if self._uploader and self._uploader.has_started:
            if exit_status.status == "stopped":
                self._uploader.hurry()
            self._display.line(f"Uploading to {self._uploader.url}.")
            self._uploader.finish()
        code = {"failed": 1, "stopped": 128 + (exit_status.signal or signal.SIGTERM)}.get(exit_status.status, 0)
        return Result(exit_status.status, self.folder, summary, code)

    def _with_reports(self, exit_status: ExitStatus) -> ExitStatus:
        """A script's exit status, with the results that it has given to `launcher.report`, also in earlier starts."""
        if not (self.folder / files.METRICS).exists():
            return exit_status
        from launcher.reporting.records import read_chunks, read_records

        if not any(event.get("kind") == "start" for event in read_records(self.folder / files.EVENTS)):
            return exit_status  # The file is the script's own.
        objective, best, last, names = self.config.objective, None, None, set[str]()
        for chunk in read_chunks(self.folder / files.METRICS):
            for record in (each for each in chunk if each.get("kind") == "validation"):
                last, value = record, objective_in(record, objective)
                best = value if value is not None and objective.prefers(value, best) else best
                names.update(metrics_of(record))
        if names and objective.name_in(dict.fromkeys(names)) not in names and exit_status.status == "completed":
            reported = printable(", ".join(sorted(names)[:20]))
            self._display.warn(f"objective.metric={objective.metric}, but the script has reported only {reported}.")
        fields = {"steps": last.get("step", 0) if last else 0, "validation": last, "objective": best}
        if exit_status.status == "stopped" and self._follower.rung:
            return ExitStatus("pruned", fields | {"objective": self._follower.rung["objective"]})
        return replace(exit_status, fields=fields)

    def after_upload(self, result: Result, uploader: Uploader) -> Result:
        """The result once the final upload has ended. If that has failed, a completed job counts as failed."""
        if error := uploader.error(self.folder):
            status = "failed" if result.status in ("completed", "pruned") else result.status
            summary = result.summary | {"status": status, "error": "\n\n".join(filter(None, [result.error, error]))}
            return Result(status, result.run_dir, summary, result.exit_code or 1)
        command = shlex.join(["python", "-m", "launcher", f"resume={uploader.url}"])
        self._display.line("Uploaded." + (f" To resume on another machine: {command}" * (result.status == "stopped")))
        return result

    def _summary(self, exit_status: ExitStatus) -> files.Record:
        progress = self._follower.summary()
        if not self._follower.start:
            # This resume ended before its first step, so the earlier summary's numbers still hold.
            earlier = files.read_json(self.folder / files.SUMMARY)
            progress = {key: earlier.get(key, value) for key, value in progress.items()}
        dtype = None if self.config.script else lowest_dtype(self.config.amp)
        workers = self._world_size if self.config.script else None  # A recipe's are in its start event.
        hardware = {"world_size": self._world_size, "workers": workers, "device": self.config.device, "dtype": dtype}
        summary = {
            "format": files.FORMAT,
            "status": exit_status.status,
            **hardware,
            **progress,
            **self._follower.time_spent.summary(),
            **exit_status.fields,
        }
        summary |= {
            "best_step": step_of_best(self.folder),
            "restarts": self.restarts,
            "seconds": round(time.monotonic() - self._started, 3),
            "versions": versions(),
        }
        return files.finite_or_none(summary | ({"error": exit_status.error} if exit_status.status == "failed" else {}))

    def _print_result(self, exit_status: ExitStatus, summary: files.Record) -> None:
        line, script = self._display.line, self.config.script
        steps = (
            f"{count(summary['steps'], 'step')} ({count(summary['batches'], 'batch')}, {summary['skipped']} skipped)"
        )
        if exit_status.status == "completed":
            clock = " on the CPU, with simulated GPUs" if self.config.device == "simulated" else ""
            line(f"Completed {'' if script else f'{steps} '}in {summary['seconds']:.1f} s{clock}.")
            if self.config.smoke and not script:
                line("The smoke run passed. It does not try loggers or uploads.")
        if exit_status.status != "failed" and (time_spent := self._follower.time_spent).seconds:
            line(describe_limit(time_spent, self.config, summary.get("cuda_graphs") or {}))
        if summary["best_step"] not in (None, summary["steps"]):
            line(f"The best weights are those of step {summary['best_step']:,}, in {files.BEST}.")
        if calls := summary.get("device_calls"):
            counts = (count(calls["launches"], "launch"), count(calls["syncs"], "host sync"))
            line(f"Per step on a simulated GPU: {', '.join(counts)}, {count(calls['collectives'], 'collective')}.")
        if exit_status.status == "stopped":
            saved = next(iter(list_checkpoints(self.folder / files.CHECKPOINTS)), None)
            is_remote = files.is_node_folder(self.folder)
            state = "" if script or is_remote else f" Step {saved} is saved." if saved else " Nothing is saved yet."
            line(" ".join(filter(None, [f"Stopped by {signal_name(exit_status.signal)}.{state}", exit_status.error])))
            # The other nodes may not see this node's folder.
            uses_store = self.config.upload_to and self.config.nodes != 1
            place = f"resume={show(self.config.upload_to)}" if uses_store else path_override("resume", self.folder)
            words = ["python", "-m", "launcher", place]
            if self.config.nodes != 1:
                words += [f"nodes={self.config.nodes}", f"rendezvous={self.config.rendezvous}"]
            rejoin = "The other nodes go on. To rejoin them, run the same command again."
            line(rejoin if exit_status.others_go_on else f"To resume: {shlex.join(words)}")
        line(f"{'The logs of this node' if files.is_node_folder(self.folder) else 'Run folder'}: {self.folder}")


def versions() -> dict[str, str]:
    found = {name: metadata.version(package) for name, package in (("torch", "torch"), ("hydra", "hydra-core"))}
    return {"launcher": launcher.__version__, "python": platform.python_version(), **found}

"""The Weights & Biases logger."""

import html
import io
import os
import uuid
from pathlib import Path
from typing import Any

from launcher.runs.folder import read_json, write_json
from launcher.runs.logged.records import read_image
from launcher.runs.loggers.forwarding import CLOSE_SECONDS, logged_values, new_records, scalars

STATE = "wandb.json"
_SETTINGS: dict[str, Any] = {
    # W&B would print into the progress bar, and upload whatever this process prints.
    "console": "off",
    "silent": True,
    # W&B's metadata has the command line, with any secret that was typed. Its statistics are those of the launcher's
    # process, not of the workers.
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_disable_stats": True,
    "save_code": False,
    # Without a limit, W&B's exit handler keeps the process alive for as long as its server cannot be reached.
    "finish_timeout": CLOSE_SECONDS - 10,
    "finish_timeout_raises": True,
}


class WandB:
    """A logger for Weights & Biases. `options` go to `wandb.init`, and `settings` to `wandb.Settings`."""

    def __init__(self, settings: dict[str, Any] | None = None, **options: Any) -> None:
        # An offline run should not use the network.
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        try:
            import wandb
        except ImportError as error:
            raise ImportError(f"{error}. Run: pip install wandb") from None
        self._wandb = wandb
        self._settings = wandb.Settings(**(_SETTINGS | (settings or {})))
        self._options = {name: _as_text(name, value) for name, value in options.items() if value is not None}

    def start(self, folder: Path, config: dict[str, Any]) -> None:
        self._folder = folder = folder.resolve()
        environment = self._wandb.setup().settings
        self._require_login(self._options.get("mode", environment.mode))
        self._state_path = folder / STATE
        state = read_json(self._state_path)
        # A new random id, since W&B refuses many characters of a folder's name, and the id of a deleted run.
        run_id = self._options.get("id") or state.get("run_id") or uuid.uuid4().hex[:16]
        state = state if state.get("run_id") == run_id else {}
        in_sweep = (folder.parent / "multirun.yaml").is_file()
        defaults: dict[str, Any] = {
            "project": environment.project or "amp-launcher",
            "name": environment.run_name or (f"{folder.parent.name}/{folder.name}" if in_sweep else folder.name),
            "group": environment.run_group or (folder.parent.name if in_sweep else None),
            "dir": str(folder),
            "resume": "allow",
        }
        # With `create_new`, the jobs of a sweep each have a run in the same process.
        fixed: dict[str, Any] = {"id": run_id, "config": config, "settings": self._settings, "reinit": "create_new"}
        self._run = self._wandb.init(**(defaults | self._options | fixed))
        # W&B drops a row whose own step does not grow. So that step counts rows, and the plots use our `step`.
        self._run.define_metric("step", hidden=True)
        self._run.define_metric("*", step_metric="step")
        self._rows: int = max(state.get("rows", 0), self._run.step)
        self._last_steps: dict[str, int] = state.get("last_steps", {})
        self._save_state()

    def log(self, records: list[dict[str, Any]]) -> None:
        for record in new_records(records, self._last_steps):
            self._add_row(record["step"], dict(scalars(record)))
        self._save_state()

    def log_values(self, records: list[dict[str, Any]]) -> None:
        wandb = self._wandb
        for record in new_records(records, self._last_steps, "logged "):
            row = dict(logged_values(record, "numbers"))
            for name, histogram in logged_values(record, "histograms"):
                row[name] = wandb.Histogram(np_histogram=(histogram["counts"], histogram["edges"]))
            for name, text in logged_values(record, "texts"):
                row[_folder_name(name)] = wandb.Html(io.StringIO(f"<pre>{html.escape(text)}</pre>"))
            for name, image in logged_values(record, "images"):
                if read_image(self._folder, image):
                    row[_folder_name(name)] = wandb.Image(str(self._folder / image["file"]))
            self._add_row(record["step"], row)
        self._save_state()

    def _add_row(self, step: int, values: dict[str, Any]) -> None:
        self._run.log({"step": step, **values}, step=self._rows, commit=True)
        self._rows += 1

    def close(self, status: str) -> None:
        self._run.summary["status"] = status
        try:
            self._run.finish(exit_code=1 if status == "failed" else 0)
        except TimeoutError:
            raise TimeoutError(
                f"its upload did not end. To finish it: wandb sync {self._run.settings.sync_dir}"
            ) from None

    def _require_login(self, mode: str) -> None:
        """`wandb.init` would ask for a key on the terminal, in the middle of the progress bar."""
        is_logged_in = self._settings.api_key or self._wandb.run is not None
        if mode in ("online", "shared") and not (is_logged_in or self._wandb.login(prompt=False, verify=False)):
            raise PermissionError("W&B has no API key. Run `wandb login`, set WANDB_API_KEY, or use its mode=offline")

    def _save_state(self) -> None:
        write_json(self._state_path, {"run_id": self._run.id, "rows": self._rows, "last_steps": self._last_steps})


def _folder_name(name: str) -> str:
    """W&B makes a path from the name of a text or an image, so `..` would lead out of its folder."""
    return name.replace("..", "__")


def _as_text(name: str, value: Any) -> Any:
    """`logger.name=1` gives a number, where W&B takes only text."""
    if name == "tags":
        return [str(tag) for tag in (value if isinstance(value, list) else [value])]
    return str(value) if name in ("project", "entity", "name", "group", "id", "job_type", "notes") else value

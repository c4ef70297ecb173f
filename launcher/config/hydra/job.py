"""What Hydra does around a job that it starts itself: the callbacks, the environment and the working directory."""

import copy
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus, env_override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write

import launcher
from launcher.config.hydra.files import HydraCallbacks
from launcher.config.schema import Config
from launcher.config.secrets import escape, stored_values
from launcher.errors import TrainingError


@dataclass(frozen=True)
class SweepCallbacks:
    """The callbacks of a sweep, and the `hydra.callbacks` that they were built from."""

    built: HydraCallbacks
    settings: Any
    folder: str


class JobCallbacks:
    """Calls `hydra.callbacks` for one job. `own` has Hydra's settings for it.

    As in Hydra, the jobs of a sweep share the sweep's callback objects, and only a single run gets `on_run_start`
    and `on_run_end`.
    """

    def __init__(self, own: DictConfig, config: Config, sweep: SweepCallbacks | None) -> None:
        self._own, self._sweep = own, sweep
        if sweep and sweep.settings == OmegaConf.to_container(own.hydra.callbacks):
            self._callbacks = sweep.built
        else:
            self._callbacks = HydraCallbacks(self._whole_config(config))
        self._running: DictConfig | None = None

    def start(self, config: Config) -> None:
        """Called when the run folder exists, before the workers start."""
        self._running = whole = self._whole_config(config)
        HydraConfig.instance().set_config(whole)
        if not self._sweep:
            self._callbacks.on_run_start(config=whole, config_name=None)
        self._callbacks.on_job_start(config=whole, task_function=launcher.train)

    def end(self, summary: dict[str, Any] | None = None) -> None:
        """Does nothing unless the job has started and not ended. Without a summary, the job counts as failed."""
        whole, self._running = self._running, None
        if whole is None:
            return
        summary = summary or {"error": "The job was refused or interrupted."}
        is_completed = summary.get("status") in ("completed", "pruned")
        error = TrainingError(summary.get("error") or "The job was stopped before its end.")
        returned = JobReturn(
            overrides=list(whole.hydra.overrides.task),
            cfg=OmegaConf.masked_copy(whole, [str(key) for key in whole if key != "hydra"]),
            hydra_cfg=OmegaConf.masked_copy(whole, "hydra"),
            working_dir=whole.run_dir if whole.chdir else os.getcwd(),
            task_name=whole.hydra.job.name,
            status=JobStatus.COMPLETED if is_completed else JobStatus.FAILED,
            _return_value=summary.get("objective") if is_completed else error,
        )
        HydraConfig.instance().set_config(whole)
        self._callbacks.on_job_end(config=whole, job_return=returned)
        if not self._sweep:
            self._callbacks.on_run_end(config=whole, config_name=None, job_return=returned)

    def _whole_config(self, config: Config) -> DictConfig:
        """The job's config as its config.yaml has it, with Hydra's settings under `hydra`."""
        values = stored_values(asdict(config))
        whole = OmegaConf.create(values)
        whole.hydra = copy.deepcopy(self._own.hydra)
        with read_write(whole.hydra):
            whole.hydra.job.env_set = values["env_set"]
            whole.hydra.mode = RunMode.MULTIRUN if self._sweep else RunMode.RUN
            if self._sweep:
                whole.hydra.sweep.dir = escape(self._sweep.folder)
            if config.run_dir:
                whole.hydra.runtime.output_dir = whole.hydra.run.dir = escape(config.run_dir)
        return whole


@contextmanager
def job_environment(config: Config) -> Iterator[None]:
    """Sets `env_set` in this process, for its logger and callbacks. Afterwards it undoes that, and any `chdir`."""
    original = os.getcwd() if config.chdir else None
    try:
        with env_override(config.env_set):
            yield
    finally:
        if original:
            os.chdir(original)


def enter_run_folder(folder: str) -> None:
    """Makes it the working directory. As in Hydra, `get_original_cwd` and `to_absolute_path` know the earlier one."""
    own = OmegaConf.create({"hydra": OmegaConf.structured(HydraConf)})
    own.hydra.runtime.cwd, own.hydra.runtime.output_dir = escape(os.getcwd()), escape(folder)
    HydraConfig.instance().set_config(own)
    sys.path[:] = [os.path.abspath(entry) if os.path.exists(entry or ".") else entry for entry in sys.path]
    os.chdir(folder)

"""What a launcher passes to its agent and workers."""

import os
import pickle
import sys
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from launcher.config.schema import Config
from launcher.config.targets import Given
from launcher.reporting.terminal import Hardware


@dataclass(frozen=True)
class Plan:
    """A job's config and the function that its workers run.

    Each worker calls `task(recipe, config, context, *arguments)`, which returns fields for the summary.
    """

    config: Config
    task: str = "launcher.training.run:run_recipe"
    arguments: tuple[Any, ...] = ()
    # The `Given` from Python. It stays pickled until it reaches a process that may run the user's code.
    packed_recipe: bytes | None = None
    folder_token: str = ""  # the value of the launcher's `FolderToken`, on the node that holds the run folder
    hardware: Hardware = field(default_factory=Hardware)  # as a check on this machine has found it
    has_found_gpus: bool = False  # A check on this machine has turned `device=auto` into `cuda`.
    out: Path | None = None  # the file that the job's result will replace, and that it must therefore not read

    def checked(self, placed: Config) -> "Plan":
        found = self.has_found_gpus or (self.config.device, placed.device) == ("auto", "cuda")
        return replace(self, config=placed, has_found_gpus=found)

    def to_start(self) -> "Plan":
        """With `device=auto` again, because `device=cuda` would need a GPU for each slot."""
        return replace(self, config=replace(self.config, device="auto")) if self.has_found_gpus else self

    def enter_working_folder(self) -> None:
        """Applies `python_path`. With `chdir=true`, moves into the run folder; a job that is only checked has none."""
        sys.path += [folder for folder in self.config.python_path if folder not in sys.path]
        if self.out:
            from launcher.runs.output import refuse_reading

            refuse_reading(self.out)
        if self.config.chdir and os.path.isdir(self.config.run_dir or ""):
            # Imported here, so that other jobs' workers do not wait for Hydra.
            from launcher.config.hydra.job import enter_run_folder

            enter_run_folder(str(self.config.run_dir))

    def pausing_at(self, share: Fraction | None) -> "Plan":
        """The training job that ends as `pruned` after that share of its length. With None, it runs to its end."""
        return replace(self, arguments=(share,))

    def given_recipe(self) -> Given:
        return Given() if self.packed_recipe is None else pickle.loads(self.packed_recipe)

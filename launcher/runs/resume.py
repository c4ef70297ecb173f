"""Choosing and locking the run folder: a new one, one to resume in place, or a new one that resumes another."""

import os
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from launcher.config.arguments import BUILT_IN_PATHS
from launcher.config.last_run import fitted_micro_batch_size
from launcher.config.lightning import OF_THE_LOADER
from launcher.config.schema import Config, flatten, on_resume, show
from launcher.config.secrets import differs_only_in_secrets, has_references, read_stored_values
from launcher.config.targets import OBJECT, script_file
from launcher.config.typed import build_config
from launcher.config.upgrade import is_before_versions, needs_first_version, recipe_as_begun, upgrade_config
from launcher.config.yaml_file import read_hashes, read_yaml, to_yaml
from launcher.errors import Problem, Refusal, TrainingError, refusal
from launcher.object_store import is_url
from launcher.os_errors import refusing_os_errors
from launcher.redaction import blank_secrets
from launcher.runs import checkpoints, folder, own_files, smoke
from launcher.runs.changes import standing_changes
from launcher.runs.folder import BEST, CHECKPOINTS, CONFIG, EVENTS, LOCK, LOGS, METRICS, MODEL, OWNER, SUMMARY, TIMING
from launcher.runs.links import leads_out, remove_links
from launcher.runs.logged.records import copy_images
from launcher.runs.ownership import FolderToken
from launcher.runs.secrets_file import save_typed_secrets
from launcher.runs.sources import SourceFile, digest_of, write_record
from launcher.runs.weights import step_of_best


@dataclass
class LockedFolder:
    """A locked run folder, and the config that is to run in it."""

    config: Config
    path: Path
    lock: int
    token: FolderToken
    is_new: bool
    existed: bool
    earlier_names: Collection[str] = ()  # of the files that the folder had before a smoke run

    @property
    def holds_training(self) -> bool:
        """Whether workers have started in the folder, and it has weights."""
        path = self.token.find()
        return bool(path and (path / EVENTS).exists() and (_checkpoints_of(path) or (path / MODEL).exists()))

    def release(self) -> None:
        self.token.end_round()
        if path := self.token.find():
            checkpoints.clean_up(path / CHECKPOINTS)
            for log in (path / LOGS).glob("rank-*.log"):
                if not leads_out(log, path):
                    blank_secrets(log)
            with suppress(TrainingError):
                own_files.end_launch(path)
            if smoke.is_smoke(self.config):
                with suppress(TrainingError):
                    smoke.mark(path, self.earlier_names)
            for parent in (path, path / CHECKPOINTS):
                shutil.rmtree(parent / folder.UPLOADING, ignore_errors=True)
        os.close(self.lock)

    def abandon(self) -> None:
        """After a refusal: removes what this launch created, so that the corrected command can use the folder.

        A folder that holds training stays as it is.
        """
        self.token.end_round()
        path = self.token.find()
        if path and self.is_new and not self.holds_training:
            shutil.rmtree(path / CHECKPOINTS, ignore_errors=True)
            marks = (path / name for name in (folder.UPLOAD, own_files.RECORD, OWNER, LOCK))
            for file in (*own_files.launchers_files(path), *marks):
                with suppress(OSError):
                    file.unlink()
            for made in (path / LOGS, path / folder.MEDIA, *([] if self.existed else [path])):
                with suppress(OSError):
                    made.rmdir()
        elif path:
            with suppress(TrainingError):
                own_files.end_launch(path)
        os.close(self.lock)


def saved_form(config: Config) -> str:
    """The text of `config.yaml`, which is enough to start the same run again from its first step."""
    return to_yaml(replace(config, resume=None, determined=None, allow_changed_data=False))


@refusing_os_errors()
def check_folder(config: Config, warn: Callable[[str], None]) -> Config:
    """Refuses a folder that cannot be used. Returns the config, with the values that a resume keeps. Writes nothing."""
    config = _apart_from_real_runs(config)
    source, target = _source_and_target(config)
    if target:
        own_files.require_room(target, config.recipe.get("_target_", ""))
    if _holds_other_run(target, source):
        fix = (
            "Add resume=auto to continue it, or choose another run_dir."
            if source is None
            else "Choose another run_dir."
        )
        raise refusal(f"run_dir={target}", "That folder holds another run.", fix)
    if source is None:
        return config
    folder.read_json(source / SUMMARY)
    saved = _checkpoints_of(source)
    for checkpoint in saved:
        folder.read_json(checkpoint / folder.MANIFEST)
    if not (source / CONFIG).is_file():
        why = f"It has no {CONFIG}, so it is neither a run nor one of a run's checkpoints."
        raise refusal(f"{source} cannot be resumed", why, "Give a run's folder. For a sweep, repeat its command.")
    first = read_config(source).init_from
    if not (saved or (source / MODEL).exists()):
        return replace(config, init_from=config.init_from or first)
    if config.init_from not in (None, first):
        warn(f"Ignoring init_from={config.init_from}: the run began with init_from={show(first)}, and goes on.")
    return check_changes(source, replace(config, init_from=first), warn)


def check_changes(source: Path, config: Config, warn: Callable[[str], None]) -> Config:
    """`carry_over` from the config that is saved in `source`."""
    earlier = read_config(source)
    if config.resume == "auto":
        config = replace(config, recipe=recipe_as_begun(earlier.recipe, config.recipe))
    return carry_over(_with_arguments_of(config, earlier), config, warn)


def continued_folder(config: Config) -> Path | None:
    """The folder of the run that `config` continues in place, or None if it needs a new one."""
    source, target = _source_and_target(replace(config, resume="auto") if is_url(config.resume) else config)
    return target if source and target and _continues_in_place(source, target) else None


@refusing_os_errors()
def earlier_config(config: Config) -> Config | None:
    """The saved config of the run that `config` resumes. None if there is none, or if it has trained nothing yet."""
    source, _ = _source_and_target(config)
    if source and (source / CONFIG).is_file() and (_checkpoints_of(source) or (source / MODEL).exists()):
        return read_config(source)
    return None


def require_version_as_begun(config: Config, recipe: Any) -> None:
    """The saved config gives a built-in recipe its version, but it cannot give it to an object or to a subclass."""
    if (name := needs_first_version(recipe)) and earlier_config(config):
        source, _ = _source_and_target(config)
        if source and is_before_versions(read_yaml(source / CONFIG)):
            why = f"It began with an earlier release, in which {name} had other tokens or another loss."
            raise refusal(f"using {source} with version={recipe.version}", why, f"Pass version=1 to {name}.")


def read_config(source: Path) -> Config:
    saved = upgrade_config(read_yaml(source / CONFIG))
    config, problems = build_config(read_stored_values(saved, read_hashes(source / CONFIG)))
    if problems:
        raise refusal(f"{source / CONFIG} cannot be read", problems[0].why, "Restore it, or upgrade amp-launcher.")
    return config


def _with_arguments_of(config: Config, earlier: Config) -> Config:
    """Hides the arguments that only one config gives. `checks/same_arguments.py` checks those."""

    def aligned(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
        return {name: old.get(name, value) for name, value in new.items()} if old and new else old

    if isinstance(earlier.scheduler, dict) and isinstance(config.scheduler, dict):
        steps = earlier.schedule.total_steps
        earlier = replace(earlier, scheduler=aligned(earlier.scheduler, config.scheduler)).with_schedule_steps(steps)
    return replace(
        earlier, recipe=aligned(earlier.recipe, config.recipe), optimizer=aligned(earlier.optimizer, config.optimizer)
    )


@refusing_os_errors()
def take_folder(config: Config, warn: Callable[[str], None]) -> LockedFolder:
    """Checks, creates and locks the run folder."""
    # Workers import this module too, and importing Hydra would slow their start.
    from launcher.config.compose.quoting import shell_override

    asked, config = config.run_dir or config.resume, _apart_from_real_runs(config)
    source, target = _source_and_target(config)
    if config.smoke and target and asked not in (None, str(target)):
        warn(f"A smoke run changes no other run, so it writes to {target}, and not to {asked}.")
    existed = target is not None and target.exists()
    if target is not None and (target / LOCK).exists():
        # If a run is still going on there, say that before any other refusal.
        os.close(folder.lock_folder(target))
    checked = check_folder(config, warn)
    if source is not None and not (config.script or _checkpoints_of(source)):
        is_final = (source / MODEL).exists() or folder.read_json(source / SUMMARY).get("status") == "completed"
        if is_final or (source / BEST).exists():
            why = "It has weights, but no checkpoint: starting it again would overwrite its results."
            fix = f"Start from its weights with {shell_override('init_from', source if is_final else source / BEST)}"
            raise refusal(f"{source} cannot be resumed", why, fix)
        warn(f"{source} has no checkpoint yet, so it starts from its first step.")
    path = target or folder.new_folder()
    folder.make_folder(path)
    lock = folder.lock_folder(path)
    try:
        if smoke.holds_smoke_run(path):
            smoke.move_aside(path, warn)
        earlier_names = os.listdir(path)
        token = FolderToken.create(path)
    except BaseException:
        os.close(lock)
        raise
    held = LockedFolder(replace(checked, run_dir=str(path)), path, lock, token, False, existed, earlier_names)
    try:
        held.is_new = not folder.holds_run(path)
        if not held.is_new and source is None:
            raise refusal(f"run_dir={path}", "Another run has just been made there.", "Choose another run_dir.")
        remove_links(path, warn)
        own_files.begin_launch(path)
        if held.is_new and source is not None:
            _copy_history(source, path, warn)
        save_typed_secrets(path, held.config)
        if held.is_new:
            folder.write_text(path / CONFIG, saved_form(held.config))
        if digest := digest_of(script := script_file(config.script, config.python_path)):
            write_record(token, {"__main__": SourceFile(script, digest)})
        folder.make_folder(path / LOGS)
    except BaseException:
        held.abandon()
        raise
    return held


def carry_over(earlier: Config, config: Config, warn: Callable[[str], None]) -> Config:
    """`config` with the values that were chosen at the first start. Refuses changes that make it a different run."""
    if config.global_batch_size == OF_THE_LOADER:
        config = replace(config, global_batch_size=earlier.global_batch_size)
    # With `auto`, the key may be a recipe's default that the run has never used.
    keeps_size = config.resume == "auto" and config.micro_batch_tokens and earlier.micro_batch_size
    if keeps_size or not (config.micro_batch_size or config.micro_batch_tokens):
        size = fitted_micro_batch_size(vars(earlier), config.global_batch_size)
        config = replace(config, micro_batch_size=size, micro_batch_tokens=earlier.micro_batch_tokens)
    if keeps_size:
        warn(f"The run keeps micro_batch_size={size}. To change to micro_batch_tokens, use resume=FOLDER.")
    if config.schedule.total_steps is None:
        config = config.with_schedule_steps(earlier.schedule.total_steps)
    if config.tf32 is None and earlier.tf32 is not True:
        config = replace(config, tf32=earlier.tf32)
    if config.amp.dtype is None:
        config = replace(config, amp=replace(config.amp, dtype=earlier.amp.dtype))
    if config.resume == "auto":
        # The command may be older than these keys, whose defaults are not what a run of that time has done.
        widens, rounds = (
            config.amp.widen_weights and earlier.amp.widen_weights,
            config.amp.round_inputs or earlier.amp.round_inputs,
        )
        amp = replace(config.amp, widen_weights=widens, round_inputs=rounds)
        config = replace(config, amp=amp, keep_eval_mode=config.keep_eval_mode or earlier.keep_eval_mode)
    if type(earlier.scheduler) is not type(config.scheduler):
        why = f"The run has scheduler={_scheduler_name(earlier)}, and changing it would make this a different run."
        fix = "Leave the scheduler as it was, or start a new run from its weights with init_from=."
        raise refusal(f"resuming with scheduler={_scheduler_name(config)}", why, fix)
    before, now = flatten(earlier), flatten(config)
    problems = []
    for key in dict.fromkeys([*before, *now]):
        old, new = before.get(key), now.get(key)
        if differs_only_in_secrets(key, old, new) or on_resume(key) == "free" or _has_no_effect(key, earlier, config):
            continue
        is_same_reference = has_references(old) and show(old) == show(new)
        if on_resume(key) == "reported" or f".{OBJECT}." in key or _is_moved_file(key, old, new):
            consequence = "so the results may not be bit-identical to an uninterrupted run"
            now_is = "has another value now" if is_same_reference else f"is now {show(new)}"
            warn(f"{key} was {show(old)} and {now_is}, {consequence}.")
        elif is_same_reference:
            why = "The environment gave it another value when the run began, so this would be a different run."
            fix = "Set the variable as it was. A secret may change, if its key or its variable is named like API_KEY."
            problems.append(Problem(f"resuming with {key}={show(new)}", why, fix))
        elif is_recorded_change(key, old, new) and not config.script:
            problems += _unintended_change(config, key, old, new)  # The workers name the others, with their step.
        elif key != "amp.enabled":
            why = f"The run has {key}={show(old)}, and changing it would make this a different run."
            fix = f"Use {key}={show(old)}, or start a new run from its weights with init_from=."
            problems.append(Problem(f"resuming with {key}={show(new)}", why, fix))
    if problems:
        raise Refusal(*problems)
    return config


def is_recorded_change(key: str, old: Any, new: Any) -> bool:
    """Whether a resume may make this change. Of the optimizer's arguments, only numbers may change."""

    def has_other_numbers(old: Any, new: Any) -> bool:
        if isinstance(old, list) and isinstance(new, list):
            return len(old) == len(new) and all(a == b or has_other_numbers(a, b) for a, b in zip(old, new))  # noqa: B905
        return type(old) in (int, float) and type(new) in (int, float)

    return on_resume(key) == "recorded" and (not key.startswith("optimizer.") or has_other_numbers(old, new))


def _unintended_change(config: Config, key: str, old: Any, new: Any) -> list[Problem]:
    """`resume=auto` is in commands that are repeated, so another value there need not be meant for this run."""
    if config.resume != "auto" or not config.run_dir:
        return []
    run = Path(config.run_dir)
    if any((parent / name).exists() for parent in run.parents for name in (folder.SWEEP, "multirun.yaml")):
        why = f"The sweep's job has {key}={show(old)}, and changing it would make this a different run."
        fix = f"Use {key}={show(old)}, or another hydra.sweep.dir."
    elif any(each.get("key") == key and each.get("old") == new for each in standing_changes(run)):
        why = f"A resume has changed it to {show(old)}, and this command would undo that."
        fix = f"Use {key}={show(old)}. To go back, give the run's folder in the place of resume=auto."
    else:
        return []
    return [Problem(f"resuming with {key}={show(new)}", why, fix)]


def _scheduler_name(config: Config) -> str:
    return config.scheduler["_target_"] if isinstance(config.scheduler, dict) else config.scheduler.name


def _checkpoints_of(source: Path) -> list[Path]:
    if checkpoints.is_checkpoint(source):
        return [source]
    return list(checkpoints.list_checkpoints(source / CHECKPOINTS).values())


def _has_no_effect(key: str, earlier: Config, config: Config) -> bool:
    """Whether two different values of `key` mean the same for the run."""
    if key == "device":
        return "auto" in (earlier.device, config.device)
    if key == "smoke":
        return config.smoke
    return key.startswith("amp.") and not (earlier.amp.enabled or config.amp.enabled)


def _is_moved_file(key: str, old: object, new: object) -> bool:
    """Whether the change is only a new path of the recipe's data, or of a class's source file."""
    if key in [f"recipe.{name}" for name in BUILT_IN_PATHS]:
        return True
    return key.endswith("._target_") and Path(str(old)).name == Path(str(new)).name


def _source_and_target(config: Config) -> tuple[Path | None, Path | None]:
    """The run or checkpoint to resume from, and the folder to write to (None means a new one)."""
    target = Path(config.run_dir) if config.run_dir else None
    if config.resume is None:
        return None, target
    if config.resume == "auto":
        return (target if target and folder.holds_run(target) and not smoke.holds_smoke_run(target) else None), target
    source = Path(config.resume)
    return source, target or (None if checkpoints.is_checkpoint(source) else source)


def _apart_from_real_runs(config: Config) -> Config:
    source, target = _source_and_target(config)
    # An earlier smoke run is moved aside, unless it is the one to resume.
    return config if smoke.holds_smoke_run(target) and source is None else smoke.beside_real_run(config, source, target)


def _holds_other_run(target: Path | None, source: Path | None) -> bool:
    if target is None or not folder.holds_run(target) or smoke.holds_smoke_run(target):
        return False
    return source is None or not _continues_in_place(source, target)


def _continues_in_place(source: Path, target: Path) -> bool:
    latest = next(iter(checkpoints.list_checkpoints(target / CHECKPOINTS).values()), target)
    return source.resolve() in (target.resolve(), latest.resolve())


def _copy_history(source: Path, target: Path, warn: Callable[[str], None]) -> None:
    """Copies a checkpoint and the records so far, so that the new folder does not depend on the old one."""
    if checkpoints.is_checkpoint(source):
        if damage := checkpoints.find_damage(source):
            raise refusal(f"the checkpoint {source} is damaged", f"{damage}.", "Resume from another one.")
        start: Path | None = source
    else:
        start = checkpoints.latest_intact(source / CHECKPOINTS, warn)
    if start is None:
        return
    manifest = folder.read_json(start / folder.MANIFEST)
    best = {step: start.with_name(f"step-{step}") for step in checkpoints.kept_steps(manifest)}
    with folder.writing(target):
        for step, checkpoint in (best | {manifest["step"]: start}).items():
            if checkpoint.is_dir():
                partial = shutil.copytree(checkpoint, target / CHECKPOINTS / checkpoints.partial_name(step))
                partial.rename(partial.with_name(f"step-{step}"))
        run = start.parent.parent
        best_weights = [BEST] if step_of_best(run) in best else []
        for name in (METRICS, TIMING, folder.LOGGED, *best_weights) if start.parent.name == CHECKPOINTS else ():
            if (run / name).is_file() and not leads_out(run / name, run):
                shutil.copyfile(run / name, target / name)
        if start.parent.name == CHECKPOINTS:
            copy_images(run, target, manifest["step"])

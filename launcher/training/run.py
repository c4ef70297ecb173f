"""A recipe's run on one rank: resume, build the loop, train, and write the results."""

import os
from contextlib import ExitStack, closing
from dataclasses import replace
from fractions import Fraction
from functools import cache, partial
from pathlib import Path
from typing import Any

from launcher.api.progress import current_run
from launcher.api.recipe import Recipe, is_default
from launcher.api.run_state import LoopState, RunState
from launcher.build.adapter import settled
from launcher.build.engine import build_engine, validation_loss
from launcher.build.kept_values import VALUES
from launcher.build.schedule import needs_length
from launcher.checkpoint.manager import Checkpoints
from launcher.checkpoint.transfer import FileTransfer
from launcher.checks.memory.advice import explaining_out_of_memory
from launcher.config.period import parse_duration
from launcher.config.schema import Config
from launcher.data.recipe_data import RecipeData
from launcher.distributed import accelerator
from launcher.distributed.context import Context
from launcher.distributed.slots import ASKED_DEVICE
from launcher.engine.engine import Engine
from launcher.engine.graphs.start import start_graphs, summary_of
from launcher.engine.saving import load_checkpoint
from launcher.optim.built_in_schedules import schedule_length
from launcher.runs import folder as files
from launcher.runs.changes import record_changes
from launcher.runs.folder import Record
from launcher.runs.logged.records import cut_logged
from launcher.runs.ownership import FolderToken
from launcher.runs.resume import saved_form
from launcher.training.changes import changing, earlier_config_of
from launcher.training.duties.best_weights import BestWeights
from launcher.training.duties.checkpointing import Checkpointing
from launcher.training.duties.duty import Duty
from launcher.training.duties.early_stop import EarlyStopping
from launcher.training.duties.metrics_writer import MetricsWriter
from launcher.training.duties.plateau import Plateau
from launcher.training.duties.profiler import Profiler
from launcher.training.duties.read_ahead import ReadAhead
from launcher.training.duties.rung import RungLimit
from launcher.training.duties.skip_limit import SkipLimit
from launcher.training.duties.smoke import SmokeLimit, with_short_validation
from launcher.training.duties.source_recorder import SourceRecorder
from launcher.training.duties.spikes import Spikes
from launcher.training.duties.time_limit import TimeLimit
from launcher.training.duties.timing import Timing
from launcher.training.duties.user_hooks import UserHooks
from launcher.training.duties.validation import Validation
from launcher.training.hooks.saved_state import load_hook_state
from launcher.training.last_step import SAVED_STEP, LastStep
from launcher.training.loop import Loop

FIRST_PART_DONE: Record = {"smoke": "first part"}


def run_recipe(
    recipe: Recipe, config: Config, context: Context, pause_at: Fraction | None = None, is_second_part: bool = False
) -> Record:
    """Trains in `config.run_dir`, from its latest checkpoint if it has one. Returns the fields of the summary.

    With `pause_at`, the job ends as `pruned` after that share of its length.
    The first part of a smoke run returns `FIRST_PART_DONE`. The caller then runs the second, with a new recipe.
    """
    token = FolderToken.of_worker(Path(str(config.run_dir)))
    with ExitStack() as stack:
        with context.heartbeat.long_timeout():
            sources = SourceRecorder(recipe, config, context, token)
            if transfer := FileTransfer.if_needed(context, token) if config.upload_to else None:
                stack.callback(transfer.close)
            checkpoints = Checkpoints(Path(files.CHECKPOINTS), context, config.checkpoint.keep, token, transfer)
            stack.callback(checkpoints.let_finish, config.grace_seconds)
            run = current_run()
            run.folder, run.rank = token, context.rank
            config = settled(recipe, config)
            with explaining_out_of_memory(recipe, config, context):
                engine, data, run.loop, best, seconds, values = _build(
                    recipe, config, context, checkpoints, token, stack
                )
            run.start_at(data.train.position)
            rung = RungLimit(pause_at, run.total_steps) if pause_at else None
            config = _config_to_save(config, engine, data, run.loop)
            config_text = cache(partial(saved_form, with_asked_device(config)))
            # A barrier: nothing in the folder changes until every rank has come this far without a refusal.
            run.stop_requested = context.sum([run.stop_called])[0] > 0
            gpus = _count_gpus(context)
            if context.rank == 0:
                _record_start(config, engine, data, run, gpus)

        stack.enter_context(explaining_out_of_memory(recipe, config, context, data))
        timing = Timing(context, stack)
        checkpointing = Checkpointing(checkpoints, engine, data.train, config.checkpoint.every, config_text)
        validation = Validation(engine, data.validation, recipe, validation_loss(recipe, engine), config, checkpointing)
        # Timing is first, so that it measures only the step. A step that fails the run is recorded before it does.
        duties: list[Duty] = [timing, MetricsWriter(len(engine.phases) > 1, stack), SkipLimit(engine, recipe)]
        duties.insert(1, Spikes(engine, checkpointing, config.skip_spikes))
        duties += [sources, Profiler(stack)] if config.profile else [sources]
        duties.append(Plateau(engine))
        duties += [validation, EarlyStopping(config.objective, config.early_stop.patience), best, checkpointing]
        duties += [rung] if rung else []
        if config.max_time is not None:
            duties.append(time_limit := TimeLimit(parse_duration(config.max_time) or 0, seconds, context))
            checkpointing.more_state.append(time_limit.state)
        duties += [SmokeLimit(len(engine.phases))] if config.smoke else []
        duties.append(user_hooks := UserHooks(recipe, engine, data, values, config, timing, checkpointing, stack))
        del values  # They may be large.
        counter = read_ahead = None
        if config.loader.read_ahead and accelerator.is_gpu(context.device):
            duties.append(read_ahead := ReadAhead(data.train, timing, user_hooks.runs_between_steps, context, stack))
        if config.device == "simulated":
            from launcher.training.duties.device_calls import DeviceCallCounter

            duties.insert(1, counter := DeviceCallCounter(context, stack))
        graphs = start_graphs(engine, recipe, run, stack) if engine.settings.cuda_graphs else None
        last_step = LastStep(recipe, engine, data.train, run, checkpointing, user_hooks)
        Loop(engine, data, run, duties, validation, checkpointing, timing, last_step, read_ahead).run()
        passes = {"cuda_graphs": summary_of(graphs, engine.passes)}
        if graphs:
            graphs.drop()  # `on_end` and `export` may need the memory.
        if not run.is_interrupted:
            if config.smoke and not is_second_part:
                checkpointing.save_and_wait()
                best.wait()
                return FIRST_PART_DONE
            user_hooks.on_end(engine.model)

        ending = _finish(recipe, engine, run, checkpointing, best)
        if not run.is_interrupted:
            user_hooks.write_logged("end")
        elif rung and not run.stop_signal:
            ending = rung.measure(validation, config.objective)
        return _summary(config, engine, data, run) | passes | ending | (counter.summary() if counter else {})


def _build(
    recipe: Recipe, config: Config, context: Context, checkpoints: Checkpoints, token: FolderToken, stack: ExitStack
) -> tuple[Engine, RecipeData, LoopState, BestWeights, float, Record | None]:
    """The last results are the time that counts towards `max_time` so far, and the entry for `KeptValues`."""
    saved = checkpoints.read_latest(print)
    state = LoopState(**saved.own["loop"]) if saved else LoopState()
    if saved and config.micro_batch_size is None:
        config = replace(config, micro_batch_size=saved.own["loader"]["micro_batch_size"])
    if config.smoke:
        config = with_short_validation(config)
    # Reading a config would be a large part of a restart, and one that this job has just saved is known.
    is_own = saved and context.run_on_rank_0(lambda: os.environ.get(SAVED_STEP)) == str(saved.step)
    earlier = earlier_config_of(saved, config, context) if saved and not is_own else config
    engine, data = build_engine(recipe, config, context, saved.own["loader"] if saved else None, state.schedule_steps)
    stack.callback(engine.close)
    stack.callback(data.close)
    state.schedule_steps = schedule_length(config.schedule, state.schedule_steps, data.train.total_steps)
    best = BestWeights(engine, token)
    stack.callback(best.let_finish, config.grace_seconds)
    if saved:
        with changing(earlier, config, engine, data.train, saved):
            data.train.load_state_dict(saved.own["loader"])
            best.restore(checkpoints, state, config.objective)
            load_checkpoint(engine, saved)
        load_hook_state(recipe, current_run(), saved.own, config, context.note)
        if engine.settings.shrink_on_out_of_memory:
            data.set_micro_batch_size(saved.own["loader"]["micro_batch_size"])
        return engine, data, state, best, saved.own.get("seconds", 0.0), saved.own.get(VALUES, {})
    return engine, data, state, best, 0.0, None


def _config_to_save(config: Config, engine: Engine, data: RecipeData, state: LoopState) -> Config:
    """The config with the choices of this run written in, so that it gives the same run on other slots."""
    settings = engine.settings
    if state.schedule_steps != data.train.total_steps and needs_length(config):
        config = config.with_schedule_steps(state.schedule_steps)
    micro_batch_size = "auto" if settings.shrink_on_out_of_memory else data.train.size_in_use
    tokens = data.train.micro_batch_tokens
    return replace(config, amp=settings.amp, micro_batch_size=micro_batch_size, micro_batch_tokens=tokens)


def with_asked_device(config: Config) -> Config:
    """Where `auto` has chosen GPUs, it is saved as `auto`. With `cuda`, a resume would need a GPU for each slot."""
    is_chosen = config.device == "cuda" and os.environ.get(ASKED_DEVICE) == "auto"
    return replace(config, device="auto") if is_chosen else config


def _record_start(config: Config, engine: Engine, data: RecipeData, run: RunState, gpus: int) -> None:
    run_dir = run.run_dir
    last = files.cut_records(run_dir, run.step, run.is_validated)
    if last == run.step - 1 and run.loop.last_step:  # Rank 0 was lost before it wrote that, and another rank saved.
        with closing(files.JsonLinesWriter(run_dir / files.METRICS)) as metrics:
            for record in (run.loop.last_step, *([run.loop.validation or {}] if run.is_validated else [])):
                metrics.add(record)
    elif last < run.step:
        print(
            f"{files.METRICS} has no records of steps {last + 1} to {run.step}, which the checkpoint has trained. "
            "The training is not affected, but the records and the report have a gap."
        )
    (run_dir / files.SUMMARY).unlink(missing_ok=True)
    files.add_event(
        run_dir,
        "start",
        step=run.step,
        validated=run.is_validated,
        **_hardware(config, engine),
        slots=engine.context.slots,
        gpus=gpus,
        tf32=accelerator.ops_in_tf32(engine.context.device),
        effective_batch=config.effective_batch,
        micro_batch_size=data.train.size_in_use,
        total_steps=run.total_steps,
        exchange=engine.reducer_name,
        logged_bytes=cut_logged(run_dir, run.step, run.is_validated),
    )
    record_changes(run_dir, run.changes)


def _finish(recipe: Recipe, engine: Engine, run: RunState, checkpointing: Checkpointing, best: BestWeights) -> Record:
    if run.is_interrupted:
        checkpointing.save_and_wait()
        best.wait()
        return {"status": "stopped", "signal": run.stop_signal}
    checksum = checkpointing.save_final()
    best.wait()
    with engine.context.heartbeat.long_timeout():
        if not is_default(recipe, "export"):
            model = engine.final_model() if engine.sharded or engine.context.rank == 0 else engine.model
            engine.context.run_alone("export()", lambda: _export(recipe, model, run.run_dir))
    return {"status": "completed", "checksum": checksum, "ended_by": run.ended_by or "max_length"}


def _export(recipe: Recipe, model: Any, run_dir: Path) -> None:
    """Drops what `export` returns, which `run_on_rank_0` would otherwise send to all ranks."""
    recipe.export(model, run_dir)


def _hardware(config: Config, engine: Engine) -> Record:
    context = engine.context
    return {"world_size": context.slots, "workers": context.size, "device": config.device, "dtype": engine.dtype_name}


def _count_gpus(context: Context) -> int:
    """On all nodes. All ranks must call it."""
    if not accelerator.is_gpu(context.device):
        return 0
    return len(set(context.gather((os.environ.get("GROUP_RANK"), accelerator.gpu_identity(context.device)))))


def _summary(config: Config, engine: Engine, data: RecipeData, run: RunState) -> Record:
    state = run.loop
    training_objective = (state.last_step or {}).get(config.objective.metric)
    return _hardware(config, engine) | {
        "batches": data.train.position.batches,
        "steps": run.step,
        "skipped": state.skipped,
        "loss_scale": engine.loss_scale().value,
        "validation": state.validation,
        "objective": training_objective if data.validation is None else state.best,
    }

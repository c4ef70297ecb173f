"""A phase's step with graphs. A micro-batch is first watched, then captured and checked, and from then on replayed."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from launcher.data.batches import MicroBatch, StepData
from launcher.data.seeding import derive_seed, seed_generators
from launcher.engine.agreement import Accumulated
from launcher.engine.graphs import cuda
from launcher.engine.graphs.captured_pass import CapturedPass, run_eagerly
from launcher.engine.graphs.check import EagerResult, TensorCopies, WrittenWeights
from launcher.engine.graphs.inputs import Inputs, inputs_of
from launcher.engine.graphs.job import JobGraphs
from launcher.engine.graphs.reasons import COLLECTIVE, NO_MEMORY, Reason, Unsuitable, reason_of
from launcher.engine.graphs.rest_of_step import RestOfStep
from launcher.engine.graphs.watch import Watch, finding_calls
from launcher.engine.metrics import MetricSums, NamedValues
from launcher.engine.runner import Runner
from launcher.engine.step import Stages, TrainingPhase, is_out_of_memory, loss_weights, run_micro_steps
from launcher.parallel.norms import Norms
from launcher.parallel.reducers.base import Gradients, LocalReducer, clear_gradients
from launcher.parallel.reducers.sums import GradientSums, OneRankReducer, ReplayableReducer
from launcher.parallel.replicated.optimizer import ReplicatedOptimizer
from launcher.torch_private import has_step_hooks

# A pass may fill a cache once or twice. What it does this often on the same shapes, it does always.
_MAX_FINDINGS = 3
_MAX_REMEMBERED_KEYS = 4096
_DIFFERS = Reason(
    "a replay did not give the loss and the gradients of an eager pass",
    "Look for a value on the host that the pass uses, such as the time, a seed or a file.",
)
_ADDS_TWICE = Reason(
    "its pass adds to a weight's gradient twice, and a step has several passes",
    "Use torch.autograd.grad in the place of backward(), and checkpoint with use_reentrant=False.",
)
_TAKES_TURNS = Reason("its slots take turns, as the forward pass changes the model's state")
_MAX_STEPS_IN_TURNS = 4  # in a row; filling a cache takes fewer


class _Pass(NamedTuple):
    """One micro-batch's pass in the running step."""

    micro: MicroBatch
    inputs: Inputs
    weight: float  # of its loss
    overwrites: bool  # whether its gradients take the place of the sums, and are not added to them


class GraphStages(Stages):
    """Once `job` has a reason to stay eager, these are the ordinary stages."""

    def __init__(self, job: JobGraphs, phase: TrainingPhase, device: torch.device) -> None:
        parallel = phase.optimizer.parallel
        assert isinstance(parallel, ReplicatedOptimizer)
        self._job, self._parallel, self._device, self._own_reducer = job, parallel, device, parallel.reducer
        # What replays fill. A single rank gets it with its first graph, and it then takes the place of its own reducer.
        self._replayable = parallel.reducer if isinstance(parallel.reducer, ReplayableReducer) else None
        self._rest = RestOfStep(phase.optimizer, parallel, job, device)
        self._optimizer = phase.optimizer
        self._watch: Watch | None = None
        self._weights = WrittenWeights()
        self._graphs: dict[Hashable, CapturedPass] = {}
        self._watched: dict[Hashable, None] = {}  # the keys whose last eager pass had no finding, oldest first
        self._rejected: set[Hashable] = set()  # keys with a mask of all ones, whose replay has differed
        self._findings: dict[Hashable, list[Reason]] = {}  # of the passes in a row that had one
        self._checked_at = 0  # the engine's `python_calls` when the values were last found unchanged
        self._steps_in_turns = 0
        self._has_updated = self._has_replayed = self._is_unchanged = False
        job.on_drop.append(self._drop)

    def _drop(self) -> None:
        for graph in self._graphs.values():
            graph.free()
        self._rest.free()
        self._graphs, self._watched, self._watch = {}, {}, None

    # The stages

    def accumulate(self, runner: Runner, phase: TrainingPhase, step: StepData, scale: float) -> Accumulated:
        job, self._has_replayed = self._job, False
        self._steps_in_turns = self._steps_in_turns + 1 if runner.strategy.state.takes_turns else 0
        if self._steps_in_turns and not job.reason:
            job.last_miss = _TAKES_TURNS
            job.stay_eager(_TAKES_TURNS) if self._steps_in_turns == _MAX_STEPS_IN_TURNS else job.drop()
            return super().accumulate(runner, phase, step, scale)
        passes = self._passes_of(step, loss_weights(runner.settings, step, scale))
        if not job.reason:
            self._look_for_changes(runner, step)
        for each in passes.values():
            if self._may_capture(each.inputs.key):
                self._add_graph(runner, phase, each)
        if not self._graphs and isinstance(self._own_reducer, LocalReducer):
            self._replayable = None
        self._parallel.reducer = self._replayable or self._own_reducer
        if job.reason:
            return super().accumulate(runner, phase, step, scale)
        return self._run_passes(runner, phase, step, passes)

    def _passes_of(self, step: StepData, weights: list[float]) -> dict[int, _Pass]:
        """By their place among the micro-steps. There are none if the job stays eager."""
        overwrites = len(weights) == 1 or bool(self._replayable and self._replayable.sums_each_pass)
        passes = {}
        for place, micro in enumerate(() if self._job.reason else step.micro_steps):
            if micro:
                try:
                    inputs = inputs_of(micro.batch)
                except Unsuitable as error:
                    self._job.stay_eager(error.reason)
                    return {}
                passes[place] = _Pass(micro, inputs._replace(key=(inputs.key, overwrites)), weights[place], overwrites)
        return passes

    def _run_passes(
        self, runner: Runner, phase: TrainingPhase, step: StepData, passes: dict[int, _Pass]
    ) -> Accumulated:
        """Replays those that have a graph, and watches the others."""
        reducer, last_place = self._replayable, len(step.micro_steps) - 1
        local, replayed = Accumulated(MetricSums(), out_of_memory=False), None
        reducer.restart() if reducer and self._graphs else self._parallel.reducer.begin()
        # `.grad` still has the gradients of the last update, as long as all passes are replayed.
        has_old_gradients = bool(self._graphs)

        def clear_old_gradients() -> None:
            nonlocal has_old_gradients
            if has_old_gradients:
                clear_gradients(self._parallel.parameters)
                has_old_gradients = False

        def run_pass(place: int, micro: MicroBatch) -> None:
            nonlocal replayed
            one = passes[place]
            if reducer and (graph := self._graphs.get(one.inputs.key)):
                if not one.overwrites:
                    reducer.sums.prepare_for_adding()
                graph.replay(one.inputs.tensors, micro.seed, one.weight)
                if place + 1 in passes:
                    self._job.uploads.send_ahead(passes[place + 1].micro)
                reducer.sums.mark_filled(graph.used)
                local.sums.add_values(graph.values, micro.count, copy=place < last_place)
                replayed, self._has_replayed = graph, True
            else:
                clear_old_gradients()
                local.sums.add_values(self._eager_pass(runner, phase, one), micro.count)
            self._job.count_pass(replayed is not None)

        def after_pass(_: object, last: bool) -> None:
            nonlocal replayed
            graph, replayed = replayed, None
            if reducer and graph:
                reducer.after_replay(last, graph.ready)
            else:
                clear_old_gradients()
                self._parallel.reducer.backward(None, last)

        run_micro_steps(runner, phase, step, local, run_pass, after_pass)
        if not has_old_gradients:
            self._rest.forget_update()
        return local

    def norms(self, phase: TrainingPhase, gradients: Gradients, used: list[bool]) -> Norms:
        if self._has_replayed and self._graphs:
            return self._rest.norms(gradients, used)
        return super().norms(phase, gradients, used)

    def after_reading_ahead(self, runner: Runner, upcoming: MicroBatch | None) -> None:
        self._job.uploads.send_ahead(upcoming if self._graphs else None)
        # The GPU is busy now, so this costs no time. The next step does without it, unless Python code runs before.
        self._is_unchanged = self._has_replayed and not self._changed(runner)

    def update(
        self, runner: Runner, phase: TrainingPhase, factor: float, used: Sequence[bool], closure: Callable[[], float]
    ) -> None:
        if self._has_replayed and self._graphs:
            self._rest.update(factor, used, closure, runner.python_calls)
        else:
            super().update(runner, phase, factor, used, closure)
        self._has_updated = True  # The optimizer's state has its memory now.
        has_own_code = not phase.optimizer.is_torchs_own or any(map(has_step_hooks, phase.optimizer.members))
        runner.python_calls += has_own_code or bool(self._watch and self._watch.sees_update)

    # Watching

    def _look_for_changes(self, runner: Runner, step: StepData) -> None:
        is_known = self._is_unchanged and step.was_read_ahead and self._checked_at == runner.python_calls
        self._is_unchanged = False
        if not is_known and (names := self._changed(runner)):
            self._job.drop_for_change(names[0]) if self._has_updated else self._job.drop()

    def _changed(self, runner: Runner) -> list[str]:
        """If only data have been read since the last check, a quick one does."""
        if self._watch is None:
            return []
        with runner.strategy.collectives.as_in_a_pass():
            names = self._watch.changed("quick" if self._checked_at == runner.python_calls else "thorough")
        self._checked_at = self._checked_at if names else runner.python_calls
        return names

    def _current_watch(self) -> Watch:
        self._watch = self._watch or Watch(self._job.roots, self._job.progress, self._optimizer)
        return self._watch

    def _eager_pass(self, runner: Runner, phase: TrainingPhase, one: _Pass) -> NamedValues:
        job, micro, weight = self._job, one.micro, one.weight
        if job.reason:
            return run_eagerly(runner, phase.compiled_loss, micro, weight)
        watch, copies = self._current_watch(), None
        try:
            copies = TensorCopies(watch.values.tensors, self._weights.ids) if job.pool is not None else None
            return self._watched_pass(runner, phase, one)
        except (RuntimeError, MemoryError) as error:
            if job.pool is None or not is_out_of_memory(error):
                raise
        # The graphs' memory may be all that it lacks.
        if copies:
            copies.restore()
        copies = None
        watch.values.restore()
        clear_gradients(self._parallel.parameters)
        job.stay_eager(NO_MEMORY)
        return run_eagerly(runner, phase.compiled_loss, micro, weight)

    def _watched_pass(self, runner: Runner, phase: TrainingPhase, one: _Pass) -> NamedValues:
        micro, key, weight = one.micro, one.inputs.key, one.weight
        job, watch, earlier = self._job, self._current_watch(), self._findings.get(key, [])
        seed_generators(micro.seed, self._device)
        watch.begin_pass()
        is_last_try = len(earlier) == _MAX_FINDINGS - 1
        is_traced = is_last_try and not runner.settings.compile  # Compiled code has no lines.
        lines: list[tuple[str, int]] = []
        locating = watch.locating(earlier[-1], lines) if is_traced else nullcontext()
        with self._weights.among(watch.values.tensors), locating:
            values = run_eagerly(runner, phase.compiled_loss, micro, weight)
        for known in (self._watched, self._findings):
            if len(known) > _MAX_REMEMBERED_KEYS:
                del known[next(iter(known))]
        if reason := watch.lasting_finding() or _sparse_gradient(phase):
            job.stay_eager(reason)
        elif finding := watch.finding():
            self._findings[key] = [*earlier, finding]
            job.last_miss = finding = finding.at(lines[0] if lines else _first_line(phase.loss))
            job.stay_eager(finding) if is_last_try else job.drop()
        else:
            self._findings.pop(key, None)
            self._watched[key] = None
            watch.follow_caches()
        return values

    # Capturing. It comes before the step's first pass, when the sums of the gradients are not in use.

    def _may_capture(self, key: Hashable) -> bool:
        is_new = key not in self._graphs and key not in self._rejected
        return is_new and self._has_updated and key in self._watched and self._job.has_room

    def _add_graph(self, runner: Runner, phase: TrainingPhase, one: _Pass) -> None:
        watch, collectives, reason = self._current_watch(), runner.strategy.collectives, None
        self._rest.forget_update()
        try:
            # The other ranks do not run these passes, or not now.
            with collectives.as_in_a_pass(), collectives.forbidden(COLLECTIVE):
                graph = self._checked_graph(runner, phase, one)
            if graph:
                # A cache that the watch cannot see may later free a tensor that the graph reads.
                graph.kept = cuda.live_storages(self._device)
                self._job.require_room_for_eager_pass()
        except Exception as error:
            reason = reason_of(error)
        if reason:
            with collectives.as_in_a_pass():
                watch.values.restore()
            clear_gradients(self._parallel.parameters)
            self._job.stay_eager(reason)
        runner.context.heartbeat.beat()

    def _checked_graph(self, runner: Runner, phase: TrainingPhase, one: _Pass) -> CapturedPass | None:
        watch, parallel = self._current_watch(), self._parallel
        if isinstance(self._own_reducer, LocalReducer):
            self._own_reducer.begin()  # It holds the last step's gradients.
        # The eager pass comes first, and so fills the caches. A capture would put tensors without values there.
        copies = TensorCopies(watch.values.tensors, self._weights.ids)
        eager = EagerResult(runner, phase.compiled_loss, one.micro, one.weight, parallel.parameters, copies)
        if watch.changed():  # The real pass will make this change, and is watched.
            watch.values.restore()
            return None
        if eager.adds_twice and not one.overwrites:  # An eager pass adds each part to the earlier passes' sum.
            raise Unsuitable(_ADDS_TWICE)
        if eager.has_overflowed():  # Any replay would look right.
            return None
        graph = self._graphs[one.inputs.key] = self._capture(runner, phase, one.micro, one.overwrites)
        graph.written = eager.large_written
        assert self._replayable
        if eager.is_replayed_by(graph, self._replayable.sums):
            return graph
        if not one.inputs.has_full_mask:
            raise Unsuitable(_DIFFERS)
        self._rejected.add(one.inputs.key)
        self._job.last_miss = _DIFFERS
        self._job.drop()
        return None

    def _capture(self, runner: Runner, phase: TrainingPhase, micro: MicroBatch, overwrites: bool) -> CapturedPass:
        job, parameters, watch = self._job, self._parallel.parameters, self._current_watch()
        if isinstance(self._own_reducer, LocalReducer) and not self._graphs:
            # A pool's first graph can keep its gradients where it makes them, which saves a copy in each step.
            keeps_gradients = job.pool is None and overwrites
            self._replayable = None if keeps_gradients else _one_rank_reducer(parameters)
        sums, groups = (self._replayable.sums, self._replayable.sent_groups) if self._replayable else (None, ())
        # With another seed than the check's, a value that the host derives from the seed makes the check fail.
        seed_generators(derive_seed(micro.seed, "capture"), self._device)
        watch.begin_pass()
        calls: list[Reason] = []
        with job.adding_graph() as pool, finding_calls(calls):
            graph = CapturedPass(
                runner, phase.compiled_loss, micro, parameters, sums, groups, overwrites, pool, job.uploads
            )
        if finding := calls[0] if calls else watch.finding():
            graph.free()
            raise Unsuitable(finding.at(finding.line or _first_line(phase.loss)))
        if sums is None:
            self._replayable = _one_rank_reducer(parameters, [parameter.grad for parameter in parameters])
            clear_gradients(parameters)
        return graph


def _one_rank_reducer(parameters: Sequence[torch.Tensor], gradients: Gradients | None = None) -> OneRankReducer:
    # Each sum is a tensor of its own, as in `.grad`. The order in which a GPU adds up a norm depends on the alignment.
    pairs = zip(parameters, gradients or [None] * len(parameters), strict=True)
    sums = [torch.empty_like(parameter) if gradient is None else gradient for parameter, gradient in pairs]
    return OneRankReducer(GradientSums(parameters, sums, sums))


def _sparse_gradient(phase: TrainingPhase) -> Reason | None:
    for name, parameter in zip(phase.optimizer.names, phase.optimizer.parallel.parameters, strict=True):
        if parameter.grad is not None and parameter.grad.is_sparse:
            return Reason(f"{name} has a sparse gradient", "Use sparse=False in its embedding.")
    return None


def _first_line(function: Any) -> tuple[str, int] | None:
    code = getattr(function, "__code__", None)
    return code and (code.co_filename, code.co_firstlineno)

"""The engine, which the loop, `Trainer`, validation and the comparer all use to run a model."""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, repeat
from operator import attrgetter, is_not
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from launcher.api.step_result import StepResult
from launcher.checkpoint.frozen import FrozenParameters
from launcher.checkpoint.tensor_file import Tensors
from launcher.checkpoint.weights import load_into
from launcher.config.amp import lowest_dtype
from launcher.data.batches import MicroBatch, StepData
from launcher.distributed.context import Context
from launcher.engine.agreement import ControlFlags, FlagSource
from launcher.engine.batch_loss.accumulate import WholeStepAccumulator
from launcher.engine.batch_loss.functions import BatchLoss, wrapped
from launcher.engine.item_count import ItemCounter
from launcher.engine.loss import LossFunction
from launcher.engine.make_batch import BatchMaker
from launcher.engine.runner import Runner
from launcher.engine.settings import Settings
from launcher.engine.step import OutOfMemory, Stages, StepWatch, TrainingPhase, take_step
from launcher.errors import TrainingError
from launcher.memory import return_freed_memory, reuse_freed_memory
from launcher.model.activation_checkpointing import stop_checkpointing
from launcher.model.modes import describe_eval_modules, eval_mode
from launcher.optim.managed import ManagedOptimizer
from launcher.optim.schedule import Schedule, require_lr_scale_applied
from launcher.parallel.hook_view import HookView
from launcher.parallel.optimizer_list import needs_closure
from launcher.parallel.replicated.strategy import ReplicatedStrategy
from launcher.parallel.strategy import ParallelOptimizer, Strategy
from launcher.precision.levels import Precision
from launcher.precision.scale import LossScale
from launcher.torch_private import splitting_graphs

if TYPE_CHECKING:
    from launcher.parallel.fsdp.model import ShardedModel


def _no_loss(model: Any, batch: Any) -> Any:
    raise AssertionError("A phase without a loss gets one in each call of train_phase.")


def _without(by_id: dict[int, torch.Tensor], parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [by_id[key] for key in by_id.keys() - set(map(id, parameters))]


def _set_requires_grad(parameters: Sequence[torch.Tensor], value: bool) -> None:
    list(map(torch.Tensor.requires_grad_, parameters, repeat(value)))


@dataclass(frozen=True)
class PhaseSpec:
    """The user's objects from which the engine makes one phase."""

    name: str
    optimizer: Optimizer  # an `OptimizerList` for several
    scheduler: Schedule | None = None
    loss: LossFunction = _no_loss
    every: int = 1


class Engine:
    """Joins a model, its precision, a parallel strategy, and the phases.

    All ranks must make the same calls. Only the parts of a step use `strategy`, and the insides of `phases`.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        specs: Sequence[PhaseSpec],
        settings: Settings,
        context: Context,
        sharded: "ShardedModel | None" = None,
    ) -> None:
        (return_freed_memory if sharded and context.device.type == "cpu" else reuse_freed_memory)()
        self.model, self.settings, self.context = model, settings, context
        self.precision = Precision(settings.amp, context.device)
        trained = {id(p): p for spec in specs for group in spec.optimizer.param_groups for p in group["params"]}
        self.sharded = sharded
        self.strategy: Strategy
        if sharded is None:
            replays = settings.cuda_graphs and not any(isinstance(spec.loss, BatchLoss) for spec in specs)
            parallel = replace(settings.parallel, replays=replays)
            self.strategy = ReplicatedStrategy(model, self.precision, trained, parallel, context)
        else:
            from launcher.parallel.fsdp.strategy import ShardedStrategy  # Importing FSDP2 is slow.

            self.strategy = ShardedStrategy(sharded, self.precision, trained, context)
        self.phases = {spec.name: self._make_phase(spec, trained) for spec in specs}
        self._frozen = {n: p for n, p in model.named_parameters() if not p.requires_grad and id(p) not in trained}
        self.runner = Runner(model, settings, context, self.precision, self.strategy, len(specs) > 1)
        self._hook_view = self._new_hook_view()
        self._has_stepped = False
        self.passes = 0  # this rank's, in training
        self.left_out: FrozenParameters | None = None  # of checkpoints
        self.batch_maker: BatchMaker | None = None  # if the recipe has `make_batch`
        self.counter = ItemCounter()
        self.watch = StepWatch()
        self._paused: list[torch.Tensor] = []  # the parameters that are frozen while another phase runs

    def _make_phase(self, spec: PhaseSpec, trained: dict[int, torch.Tensor]) -> TrainingPhase:
        parallel = self.strategy.distribute(spec.optimizer)
        return TrainingPhase(
            name=spec.name,
            every=spec.every,
            loss=spec.loss,
            compiled_loss=wrapped(spec.loss, partial(self._compile, parallel.overlaps))
            if self.settings.compile
            else spec.loss,
            scale=LossScale.initial(self.settings.amp),
            optimizer=self._managed(spec.optimizer, parallel, spec.scheduler),
            other_parameters=_without(trained, parallel.parameters),
            stages=WholeStepAccumulator() if isinstance(spec.loss, BatchLoss) else Stages(),
            has_closure=needs_closure(spec.optimizer),
        )

    def _managed(
        self, optimizer: Optimizer, parallel: ParallelOptimizer, schedule: Schedule | None
    ) -> ManagedOptimizer:
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        return ManagedOptimizer(optimizer, parallel, schedule, names, self.settings.ema_decay, lambda: self._hook_view)

    def _compile(self, overlaps: bool, function: LossFunction) -> LossFunction:
        # The random numbers of Inductor's own kernels depend on how the graph is split, and so on the slot count.
        compiled = torch.compile(function, options={"fallback_random": True})
        # One graph would give all gradients at its end, and no bucket could be sent earlier.
        return splitting_graphs(self.settings.parallel.bucket_mb)(compiled) if overlaps else compiled

    def adopt_new_parameters(self) -> None:
        """Takes in the parameters that a hand-written loop has added to its optimizers."""
        for phase in self.phases.values():
            old = phase.optimizer
            if old.parallel.added_parameters():
                parallel = self.strategy.redistribute(old.optimizer, old.parallel)
                phase.optimizer = self._managed(old.optimizer, parallel, old.scheduler)
                trained = {id(p): p for each in self.phases.values() for p in each.optimizer.parallel.parameters}
                for each in self.phases.values():
                    each.other_parameters = _without(trained, each.optimizer.parallel.parameters)
                self._hook_view = self._new_hook_view()
                self._frozen = {name: p for name, p in self._frozen.items() if id(p) not in trained}

    # Facts. `name` is a phase's name, and defaults to the first phase.

    @property
    def dtype_name(self) -> str:
        return lowest_dtype(self.precision.amp)

    @property
    def reducer_name(self) -> str:
        return self._phase().optimizer.parallel.reducer.name

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """The user's own optimizers by their phase's name. Those of a list are `NAME.0`, `NAME.1` and so on."""
        self._hook_view.show_optimizers()
        return {
            name if len(phase.optimizer.members) == 1 else f"{name}.{number}": member
            for name, phase in self.phases.items()
            for number, member in enumerate(phase.optimizer.members)
        }

    @property
    def schedules(self) -> list[Schedule]:
        return [phase.optimizer.scheduler for phase in self.phases.values() if phase.optimizer.scheduler]

    def loss_scale(self, name: str | None = None) -> LossScale:
        return self._phase(name).scale

    def loss_function(self, name: str | None = None) -> LossFunction:
        return self._phase(name).loss

    def trained_names(self, name: str) -> set[str]:
        """The names of the parameters that the phase's optimizers have."""
        return set(self._phase(name).optimizer.names)

    def gradients(self, name: str) -> Tensors:
        """The gradients of the phase's last update by parameter name, on rank 0."""
        optimizer = self._phase(name).optimizer
        return {optimizer.names[index]: gradient for index, gradient in optimizer.parallel.full_gradients().items()}

    def _phase(self, name: str | None = None) -> TrainingPhase:
        return next(iter(self.phases.values())) if name is None else self.phases[name]

    # Training

    def train_step(
        self,
        step: StepData,
        shrink: Callable[[], StepData],
        flags: FlagSource = ControlFlags,
        repeat: Callable[[str, StepResult], bool] | None = None,
        meanwhile: Callable[[], MicroBatch | None] | None = None,
    ) -> tuple[StepData, dict[str, StepResult], ControlFlags]:
        """Runs the phases that are due. Returns the data that were used, each phase's result, and the agreed flags.

        After running out of memory, `shrink()` gives the step in smaller micro-batches. A phase is run once more if
        `repeat(name, result)` is true. `meanwhile` is called between the last pass and the host's wait for it.
        It returns the next step's first micro-batch, if it has read that.
        """
        results: dict[str, StepResult] = {}
        for phase in self.phases.values():
            phase.optimizer.parallel.forget_gradients()
        step = self._made_step(step, shrink)
        due = [phase for phase in self.phases.values() if step.number % phase.every == 0]
        self.watch.before_phases(len(due))
        for phase in due:
            name, done = phase.name, False
            while not done:
                try:
                    results[name], agreed = self._run_phase(phase, step, flags, meanwhile if phase is due[-1] else None)
                    done = not (repeat and repeat(name, results[name]))
                except OutOfMemory:
                    step = self._made_step(shrink(), shrink)
            if step.number == phase.every:
                phase.optimizer.require_savable()
        return step, results, agreed

    def _made_step(self, step: StepData, shrink: Callable[[], StepData]) -> StepData:
        while True:
            try:
                return self.made_step(step)
            except OutOfMemory:
                step = shrink()

    def made_step(self, step: StepData) -> StepData:
        """`made` for a whole step. All ranks must call it."""
        step = self.batch_maker.step(self.runner, step) if self.batch_maker else step
        return self.counter.step(step, self.context, self.settings.average_aggregated_gradients)

    def made(self, micro: MicroBatch) -> MicroBatch:
        """What the loss gets for a micro-batch that was read: the result of `make_batch`. Its count may be 0."""
        return self.counter.micro_batch(self.batch_maker.micro_batch(self.runner, micro) if self.batch_maker else micro)

    def train_phase(
        self, name: str, step: StepData, loss: LossFunction, check: Callable[..., object] = lambda *_: None
    ) -> StepResult:
        """Runs one phase with this loss, for a hand-written loop. `check(step, results)` may run the loss again."""
        phase = self.phases[name]
        phase.loss = phase.compiled_loss = loss
        phase.optimizer.parallel.forget_gradients()
        try:
            result, _ = self._run_phase(phase, step, ControlFlags)
            check(step, {name: result})
        finally:
            phase.loss = phase.compiled_loss = _no_loss  # A closure may hold large tensors.
        return result

    def _run_phase(
        self,
        phase: TrainingPhase,
        step: StepData,
        flags: FlagSource,
        meanwhile: Callable[[], MicroBatch | None] | None = None,
    ) -> tuple[StepResult, ControlFlags]:
        if phase.optimizer.parallel.added_parameters():
            raise TrainingError(
                "An optimizer has got more parameters during the run, and a resumed run would not have them.\n"
                "  List them in its parameter groups from the start, and keep them frozen until they are to be trained."
            )
        for each in self.phases.values():
            each.optimizer.train()
        if step.number == 1:  # By now, a hook may have set the rates.
            require_lr_scale_applied(phase.optimizer.members, phase.optimizer.scheduler)
        self._paused = list(filter(attrgetter("requires_grad"), phase.other_parameters))
        _set_requires_grad(self._paused, False)
        try:
            outcome = take_step(self.runner, phase, step, flags, meanwhile, self.watch)
        finally:
            self.end_pause()
        self.passes += sum(map(bool, step.micro_steps))
        self.runner.python_calls += outcome[0].skipped or self.strategy.state.may_have_replaced
        for name in compress(self._frozen, map(is_not, map(attrgetter("grad"), self._frozen.values()), repeat(None))):
            raise TrainingError(
                f"{name} was frozen at the start, so no optimizer has it, and now it has a gradient.\n"
                "  To train it from a later step on, list it in the optimizer's parameter groups."
            )
        if not self._has_stepped and self.context.rank == 0:
            # This waits for the first step, because the loss may set the modes itself.
            trained = {id(p) for each in self.phases.values() for p in each.optimizer.parallel.parameters}
            if note := describe_eval_modules(self.model, trained):
                print(note)
            if self.precision.note:
                print(self.precision.note)
        self._has_stepped = True
        return outcome

    def end_pause(self) -> None:
        _set_requires_grad(self._paused, True)
        self._paused = []

    # Evaluation

    @contextmanager
    def evaluating(self, keeps_changes: bool = False) -> Iterator[None]:
        """Puts the model and the optimizers in eval mode, with the EMA weights if any. Afterwards all is as it was.

        With `keeps_changes`, buffers and attributes stay as the passes leave them. All ranks must run the same passes.
        """
        self.runner.python_calls += 1
        self.strategy.wait_for_passes()
        with ExitStack() as stack:
            for phase in self.phases.values():
                stack.enter_context(phase.optimizer.evaluating())
            stack.enter_context(self.strategy.weights.replaced(self._ema_weights()))
            stack.enter_context(eval_mode(self.model))
            if not keeps_changes:
                stack.enter_context(self.strategy.state.preserved())
            yield
            self.strategy.wait_for_passes()
            self.runner.unconfirmed.clear()

    def for_validation(self, micro_batches: Iterable[MicroBatch]) -> closing[Generator[MicroBatch, None, None]]:
        """The micro-batches up to a stop signal. A collective that an idle rank would miss raises an error."""
        return closing(self.strategy.collectives.for_validation(self.runner.confirming(micro_batches)))

    def _ema_weights(self) -> dict[int, torch.Tensor]:
        return {key: ema for phase in self.phases.values() for key, ema in phase.optimizer.ema_weights().items()}

    def eval_weights(self) -> dict[int, torch.Tensor]:
        return {key: value for phase in self.phases.values() for key, value in phase.optimizer.eval_weights().items()}

    # State

    @contextmanager
    def exposing_weights(self, with_gradients: bool) -> Iterator[None]:
        """For the user's code between steps. The model has its weights in full precision, and changes to them last.

        `.grad` has the gradients of the last step's updates, or without `with_gradients` is None.
        """
        self.runner.python_calls += 1
        with self._hook_view.opened(with_gradients), self.watch.around_hooks():
            yield

    def _new_hook_view(self) -> HookView:
        optimizers = [phase.optimizer.parallel for phase in self.phases.values()]
        keeps_frozen = self.strategy.shards_weights or self.settings.amp.level == "O2"
        return HookView(self.model, self.strategy, optimizers, keeps_frozen)

    def wait_for_passes(self) -> None:
        """After the user's code, which may have used a sharded model on some ranks only. All ranks must call it."""
        self.strategy.wait_for_passes()

    def model_state(self, ema: bool = False, widen: bool = True) -> tuple[Tensors, dict[str, Any]]:
        """The `state_dict` in two parts: plain tensors, with floats in fp32 or better, and everything else.

        With `ema`, it has the weights to use: the EMA if there is one, or those of the optimizers' eval mode.
        Without `widen`, 16-bit floats are not copied to fp32. That is for a writer that converts them piece by piece.
        """
        return self.strategy.weights.state((self._ema_weights() or self.eval_weights()) if ema else {}, widen)

    def whole_weights(self) -> Tensors:
        """The tensors of `model_state`, gathered if they are sharded."""
        return self.strategy.whole_weights()

    def other_state(self) -> dict[str, Any]:
        """The second part of `model_state`. One rank may ask for it alone."""
        return self.strategy.weights.state({})[1]

    def load_model_state(self, state: dict[str, Any], source: Path, resizable: Collection[str] = ()) -> None:
        self.strategy.weights.load(load_into(self.model, state, source, resizable))

    def check_replicas(self, weights: Tensors, step: int) -> None:
        """Raises on all ranks if their weights differ."""
        self.strategy.check_replicas(weights, step)

    def final_model(self) -> torch.nn.Module:
        """Ends training. Returns the model in eval mode, with its final weights (the EMA, if any) in fp32.

        For a sharded model, all ranks must call it. It becomes an ordinary model on rank 0, and of no use elsewhere.
        """
        self.close()
        if self.sharded:
            values = self._ema_weights() or self.eval_weights()
            for phase in self.phases.values():
                phase.optimizer.parallel.release()
            self.sharded.unshard_on_rank_0(values)
            return self.model.eval()
        weights, _ = self.model_state(ema=True)
        for name, value in self.model.state_dict(keep_vars=True).items():
            if name in weights:
                value.data = weights[name].to(value.device)
        return self.model.eval()

    def close(self) -> None:
        """Restores torch's own autocast lists, and the `forward` of the model's modules."""
        self.precision.close()
        self.strategy.state.close()
        stop_checkpointing(self.model)

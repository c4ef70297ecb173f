"""An engine's state in a checkpoint."""

from typing import Any

from launcher.checkpoint.frozen import FrozenParameters, left_out_weights
from launcher.checkpoint.loaded import LoadedCheckpoint
from launcher.checkpoint.manager import RankState
from launcher.checkpoint.weights import with_plain_names
from launcher.engine.engine import Engine
from launcher.errors import refusal
from launcher.precision.scale import LossScale
from launcher.structure import is_dtensor


def checkpoint_state(engine: Engine, extra: dict[str, Any], step: int | None = None) -> RankState:
    """What this rank saves, with the entries of `extra`. With a `step`, it also checks that the replicas agree."""
    engine.runner.python_calls += 1  # The caller has called the user's `state_dict`.
    weights, others = map(with_plain_names, engine.strategy.weights.state(engine.eval_weights(), widen=False))
    if step is not None:
        engine.check_replicas(weights, step)
    phases = engine.phases.items()
    nested = {"optimizers": {name: phase.optimizer.state_pieces() for name, phase in phases}, **extra}
    if engine.context.rank == 0 or any(map(is_dtensor, weights.values())):  # Each rank has a shard of the EMA.
        shared = {name: p.optimizer.shared_state() | {"scale": p.scale.state_dict()} for name, p in phases}
        nested["learners"] = shared  # That is the stored name of the phases.
    if engine.context.rank == 0:
        nested |= {"model": others, "forward_state": engine.strategy.state.state_dict()}
        nested["item_count"] = engine.counter.state_dict()
    left_out = engine.left_out.unchanged(weights) if engine.left_out else {}
    return RankState({name: value for name, value in weights.items() if name not in left_out}, nested, left_out)


def leave_out(engine: Engine, frozen: FrozenParameters) -> None:
    """From now on, checkpoints lack the parameters that no optimizer holds, while they keep their values."""
    trained = {id(p) for phase in engine.phases.values() for p in phase.optimizer.parallel.parameters}
    frozen.start(engine.model, trained, with_plain_names(engine.model_state(widen=False)[0]))
    engine.left_out = frozen


def saved_model_state(engine: Engine, checkpoint: LoadedCheckpoint) -> dict[str, Any]:
    """A checkpoint's `state_dict`, for `load_model_state`. The weights that it leaves out are the model's own."""
    saved = checkpoint.weights()
    own = with_plain_names(engine.model_state(widen=False)[0]) if saved.left_out else {}
    return saved.state | left_out_weights(saved.left_out, own, checkpoint.path, engine.context)


def load_checkpoint(engine: Engine, checkpoint: LoadedCheckpoint) -> None:
    checkpoint.shard_like(next(filter(is_dtensor, engine.model.parameters()), None))
    engine.strategy.state.load_state_dict(checkpoint.ranks[0].get("forward_state") or {"values": {}})
    engine.load_model_state(saved_model_state(engine, checkpoint), checkpoint.path, engine.strategy.state.found_keys)
    engine.counter.load_state_dict(checkpoint.ranks[0].get("item_count"))
    shared = checkpoint.ranks[0]["learners"]
    try:
        if list(shared) != list(engine.phases):
            raise ValueError(f"It has {', '.join(shared)}, and now there are {', '.join(engine.phases)}")
        for name, phase in engine.phases.items():
            pieces = [piece for rank in checkpoint.ranks for piece in rank["optimizers"].get(name, ())]
            phase.optimizer.load_state(shared[name], pieces)
            phase.scale = LossScale.restored(phase.scale.amp, shared[name]["scale"])
    except ValueError as error:
        fix = "Build the optimizers as they were, or start a new run with init_from=."
        raise refusal(f"the optimizers in {checkpoint.path} do not fit", f"{error}.", fix) from None

"""What `on_start` did to the weights and the optimizers when the run began is in its checkpoints, and is done once."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from launcher.checkpoint.shards import local_part
from launcher.engine.engine import Engine
from launcher.model.places import different, fingerprint, is_dense

CHANGED_AT_START = "changed_at_start"  # in the entry of `KeptValues`: for each hook's owner, a list of these two
_WEIGHTS, _GROUPS = "weights", "parameter groups"


@contextmanager
def noting_changes(engine: Engine, changed: list[str]) -> Iterator[None]:
    """Goes around an `on_start` of a new run, on all ranks, and fills `changed`."""
    weights, groups = _fingerprints(engine), repr(_groups(engine))
    yield
    now = _fingerprints(engine)
    own = [
        bool(different({name: (old, now.get(name)) for name, old in weights.items()})),
        repr(_groups(engine)) != groups,
    ]
    changed += [what for what, ranks in zip((_WEIGHTS, _GROUPS), engine.context.sum(own), strict=True) if ranks]


@contextmanager
def undoing_changes(engine: Engine, changed: list[str]) -> Iterator[None]:
    """Goes around that `on_start` after a resume. A kind of change that it did not make in the beginning lasts."""
    groups, state = copy.deepcopy(_groups(engine)) if _GROUPS in changed else [], {}
    if _WEIGHTS in changed:
        tensors, others = engine.model_state(widen=False)
        state = {name: each.to("cpu", copy=True) for name, each in tensors.items()} | copy.deepcopy(others)
    yield
    if state:
        engine.load_model_state(state, Path("the checkpoint"))
    for group, values in zip(_live_groups(engine), groups, strict=False):
        group.update(values)
    if changed:
        engine.context.note(
            f"on_start changed the {' and the '.join(changed)} when the run began, so they now have the checkpoint's "
            "values again. To change them after a resume, use before_step."
        )


def _fingerprints(engine: Engine) -> dict[str, Any]:
    parts = {name: local_part(each)[0] for name, each in engine.model_state(widen=False)[0].items()}
    return {name: fingerprint(each) for name, each in parts.items() if is_dense(each)}


def _live_groups(engine: Engine) -> list[dict[str, Any]]:
    return [
        group for phase in engine.phases.values() for each in phase.optimizer.members for group in each.param_groups
    ]


def _groups(engine: Engine) -> list[dict[str, Any]]:
    return [{key: value for key, value in each.items() if key != "params"} for each in _live_groups(engine)]

"""Loading one step of a run without its optimizers, so that the model computes what that step's validation did."""

from collections.abc import Mapping
from typing import Any

import torch

from launcher.api.recipe import Recipe, is_default
from launcher.checkpoint.loaded import LoadedCheckpoint
from launcher.checkpoint.weights import open_weights, plain_name
from launcher.distributed.context import Context
from launcher.engine.engine import Engine
from launcher.engine.saving import saved_model_state
from launcher.errors import Refusal, refusal
from launcher.runs.weights import ChosenWeights
from launcher.structure import is_dtensor


class SavedModel:
    """The chosen weights, and the state that rank 0 saved beside them. Nothing is read until it is used."""

    def __init__(self, weights: ChosenWeights, context: Context) -> None:
        self._weights, self._context = weights, context
        self._checkpoint = LoadedCheckpoint(weights.checkpoint, context) if weights.checkpoint else None
        # All ranks take the state of rank 0, so that the result does not depend on the slots.
        self.state: Mapping[str, Any] = self._checkpoint.ranks[0] if self._checkpoint else {}

    def load(self, engine: Engine, recipe: Recipe) -> None:
        weights, checkpoint = self._weights, self._checkpoint
        if checkpoint:
            checkpoint.shard_like(next(filter(is_dtensor, engine.model.parameters()), None))
        if forward_state := self.state.get("forward_state"):
            engine.strategy.state.load_state_dict(forward_state)
        self.load_weights(engine)
        if self.state.get("recipe"):
            recipe.load_state_dict(self.state["recipe"])
        elif checkpoint is None and not is_default(recipe, "state_dict"):
            why = "It has the state that the recipe saves with state_dict, and the result may depend on that."
            raise refusal(f"the checkpoint of step {weights.step} is gone", why, "Restore it from a copy.")

    def load_weights(self, engine: Engine) -> None:
        source = self._weights.file or self._weights.checkpoint
        assert source is not None
        engine.load_model_state(self._model_state(engine), source, engine.strategy.state.found_keys)

    def _model_state(self, engine: Engine) -> dict[str, Any]:
        if (file := self._weights.file) is None:
            assert self._checkpoint is not None
            return saved_model_state(engine, self._checkpoint) | self._ema(engine.model)
        try:
            return open_weights(file).state | self.state.get("model", {})
        except Refusal as error:
            raise refusal(
                "the weights cannot be read", error.problems[0].why, "Restore the file from a copy."
            ) from None

    def _ema(self, model: torch.nn.Module) -> dict[str, Any]:
        """The checkpoint's EMA under all names of each parameter. Empty if the run has none."""
        ids = {plain_name(name): id(value) for name, value in model.named_parameters(remove_duplicate=False)}
        by_id = {
            ids.get(plain_name(name)): tensor
            for phase in self.state["learners"].values()
            for name, tensor in zip(phase["names"], phase["ema"] or (), strict=False)
        }
        return {name: by_id[key] for name, key in ids.items() if key in by_id}

"""What training changes in the model, the recipe and the callbacks: it is saved, and their generators are seeded."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from launcher.api.progress import current_run
from launcher.api.recipe import Recipe, is_default
from launcher.data.inspection import find_generators
from launcher.data.seeding import own_generators, set_state, state_of
from launcher.data.step_loader import StepLoader
from launcher.data.streams import is_stream
from launcher.engine.engine import Engine
from launcher.model.changed_values import ChangedValues
from launcher.redaction import redact
from launcher.torch_private import own_buffers, unsaved_buffer_names

VALUES = "values"  # the entry in each rank's part of a checkpoint

# A save holds at most this, and a few copies of the model.
_MAX_BYTES, _MAX_MODEL_COPIES = 1 << 26, 4
_FIX = "If the result depends on it, make it in on_start, or keep it with state_dict and load_state_dict."


class KeptValues:
    """State is what differs from now. `saved` is applied at once. It is empty for a checkpoint without the entry."""

    def __init__(
        self,
        recipe: Recipe,
        engine: Engine,
        loaders: Iterable[StepLoader],
        saved: Mapping[str, Any] | None,
        trains: bool = True,
    ) -> None:
        model, context = engine.model, engine.context
        callbacks = current_run().callbacks.items()
        owners = {"recipe": recipe} | {f"{name}:{type(each).__name__}": each for name, each in callbacks}
        own_state = {name: each for name, each in owners.items() if not is_default(each, "state_dict")}
        datasets = [loader.dataset for loader in loaders]
        of_streams = find_generators({str(place): each for place, each in enumerate(datasets) if is_stream(each)})
        # A dataset that is a list or a tensor has only examples.
        data = [each for each in datasets if is_stream(each) or not hasattr(each, "__dict__") or torch.is_tensor(each)]
        skipped = [
            *own_state.values(),
            *data,
            *of_streams.values(),
            *engine.optimizers.values(),
            torch.default_generator,
        ]
        trained = [p for each in engine.optimizers.values() for group in each.param_groups for p in group["params"]]
        roots = {"model": model} | {name: each for name, each in owners.items() if name not in own_state}
        # These add the generators in global variables, and those beside an own `state_dict`.
        roots |= {f"generator {name}": each for name, each in find_generators(owners).items()}
        self._values = ChangedValues(roots, skipped, [*trained, *_saved_tensors(model)])
        if not all(is_default(each, "on_start") for each in owners.values()):
            self._values.count_copies_as_changed(trained)
        self._max_bytes = _MAX_BYTES + _MAX_MODEL_COPIES * 4 * sum(each.numel() for each in model.parameters())
        self._named: set[str] = set()
        if saved and saved["changes"]:
            with engine.exposing_weights(with_gradients=False):
                failed = self._values.apply(saved["changes"], context.device)
            if failed and trains:
                print(f"The checkpoint has values that this run has no place for: {_shown(failed)}. They are dropped.")
        if saved and saved["unsaved"] and trains:
            print(f"The checkpoint could not hold {_shown(list(saved['unsaved']))}. The result may differ.")
        # A run that began before generators were seeded goes on without that.
        self._seeds_generators = saved is None or saved.get("seeds_generators", False)
        self._generators = self._values.generators if self._seeds_generators else {}
        self._seed()

    def _seed(self) -> None:
        self._own_states = {name: state_of(each) for name, each in self._generators.items()}
        own_generators.update(self._generators)

    def close(self) -> None:
        """The generators are no longer seeded, and go on with their own sequences."""
        for name, generator in self._generators.items():
            own_generators.pop(name, None)
            set_state(generator, self._own_states[name])

    @contextmanager
    def unseeded(self) -> Iterator[None]:
        """For hooks and saves, which all ranks run alike. Elsewhere the generators are seeded from the position."""
        self.close()
        try:
            yield
        finally:
            self._seed()

    def state_dict(self) -> dict[str, Any]:
        """Call it inside `unseeded`. It names what cannot be saved, once."""
        changes, unsaved = self._values.changes(self._max_bytes)
        unsaved = {redact(name): why for name, why in unsaved.items()}
        for why in dict.fromkeys(why for name, why in unsaved.items() if name not in self._named):
            names = [name for name in unsaved if unsaved[name] == why and name not in self._named]
            print(f"Checkpoints lack {_shown(names)}, which has changed, because {why}.\n  {_FIX}", flush=True)
        if new := [name for name in self._values.new_generators if name not in self._named]:
            print(
                f"The generator in {_shown(new)} was made after on_start, so it is not seeded from the position. If "
                "the loss draws from it, the result depends on the slots.\n  Make it in on_start."
            )
        self._named.update(unsaved, new)
        return {"changes": changes, "unsaved": unsaved, "seeds_generators": self._seeds_generators}


def _saved_tensors(model: torch.nn.Module) -> Iterator[torch.Tensor]:
    yield from model.parameters()
    for module in model.modules():
        unsaved = unsaved_buffer_names(module)
        yield from (each for name, each in own_buffers(module).items() if each is not None and name not in unsaved)


def _shown(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")

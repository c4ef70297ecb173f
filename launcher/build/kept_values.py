"""What training changes in the model, the recipe and the callbacks: it is saved, and their generators are seeded."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from launcher.api.progress import current_run
from launcher.api.recipe import Recipe, is_default
from launcher.data.inspection import find_generators
from launcher.data.seeding import GENERATORS, own_generators, set_state, state_of
from launcher.data.step_loader import StepLoader
from launcher.data.streams import is_stream
from launcher.engine.engine import Engine
from launcher.errors import first_names, refusal
from launcher.model.changed_values import ONLY_FOR_TRAINING, ChangedValues
from launcher.model.users_code import attributes_of
from launcher.redaction import redact
from launcher.torch_private import own_buffers, unsaved_buffer_names

VALUES = "values"  # the entry in each rank's part of a checkpoint

# A save holds at most this, and a few copies of the model.
_MAX_BYTES, _MAX_MODEL_COPIES = 1 << 26, 4
_FIX = "If the result depends on it, make it in on_start, or keep it with state_dict and load_state_dict."
OR_ALLOW_LOSS = "To go on without it, add allow_lost_state=true."


class KeptValues:
    """State is what differs from now. `saved` is applied at once. It is empty for a checkpoint without the entry."""

    def __init__(
        self,
        recipe: Recipe,
        engine: Engine,
        loaders: Iterable[StepLoader],
        saved: Mapping[str, Any] | None,
    ) -> None:
        model, context = engine.model, engine.context
        callbacks = current_run().callbacks.items()
        owners = {"recipe": recipe} | {f"{name}:{type(each).__name__}": each for name, each in callbacks}
        own_state = {name: each for name, each in owners.items() if not is_default(each, "state_dict")}
        datasets = [loader.dataset for loader in loaders]
        of_streams = find_generators({str(place): each for place, each in enumerate(datasets) if is_stream(each)})
        # A dataset that is a list or a tensor has only examples.
        data = [each for each in datasets if is_stream(each) or not hasattr(each, "__dict__") or torch.is_tensor(each)]
        self.data = [*data, *of_streams.values(), torch.default_generator]  # what is no state of its owner
        skipped = [*own_state.values(), *self.data, *engine.optimizers.values()]
        trained = [p for each in engine.optimizers.values() for group in each.param_groups for p in group["params"]]
        roots = {"model": model} | {name: each for name, each in owners.items() if name not in own_state}
        # These add the generators in global variables, and those beside an own `state_dict`.
        roots |= {f"generator {name}": each for name, each in find_generators(owners).items()}
        self._values = ChangedValues(roots, skipped, [*trained, *_saved_tensors(model)])
        if not all(is_default(each, "on_start") for each in owners.values()):
            self._values.count_copies_as_changed(trained)
        self._max_bytes = _MAX_BYTES + _MAX_MODEL_COPIES * 4 * sum(each.numel() for each in model.parameters())
        self._named: set[str] = set()
        self._saved, self._context, self._roots = saved or {}, context, list(roots)
        # The names are those that `roots` give, since a generator's seed depends on its name.
        self._owners = {(f"generator [{name!r}]" if name in own_state else name): each for name, each in owners.items()}
        self._known = {id(each): each for each in (*skipped, *self._values.generators.values())}
        self._failed: dict[str, bool] = {}
        if saved and saved["changes"]:
            with engine.exposing_weights(with_gradients=False):
                self._failed = self._values.apply(saved["changes"], context.device)
        # A run that began before generators were seeded goes on without that.
        self._seeds_generators = saved is None or saved.get("seeds_generators", False)
        self._generators = self._values.generators if self._seeds_generators else {}
        self._generators = self._generators | self._new_generators(self._owners)
        self._modules = {f"model.{name}".rstrip("."): each for name, each in model.named_modules()}
        self._known |= {id(each): each for each in self._new_generators(self._modules).values()}
        self._seed()

    def require_whole(
        self, allow_lost_state: bool, is_read: Callable[[str], bool] | None = None, has_all_places: bool = True
    ) -> None:
        """Refuses if training state of `saved` is lost, and names all else that is. All ranks must call it.

        A job that does not train gives `is_read`, which says by a value's name whether the job may need it.
        Without `has_all_places`, a value may have no place just because only training makes that.
        """
        if not self._saved:
            return
        values, lost, trains = self._values, self._saved.get("lost", {}), is_read is None
        unsaved = {
            name: why
            for name, why in self._saved["unsaved"].items()
            if (trains or self._is_here(name)) and not (name in lost and values.has_again(*lost[name]))
        }
        failed = [name for name in self._failed if trains or self._is_here(name)]
        reasons = [
            f"{name} was not saved, because {why}."
            for name, why in unsaved.items()
            if name in lost and values.has_place(lost[name][0])
            if is_read is None or (is_read(name) and why not in ONLY_FOR_TRAINING)
        ]
        reasons += [
            f"The saved {name} does not fit the code."
            for name in failed
            if has_all_places and self._failed[name] and self._is_here(name)
        ]
        reasons = list(dict.fromkeys(each for of_rank in self._context.gather(reasons) for each in of_rank))
        if reasons and not allow_lost_state:
            fix = "Keep such state with your own state_dict and load_state_dict, or restore the code that had it."
            raise refusal("training state is lost", " ".join(reasons[:5]), f"{fix} {OR_ALLOW_LOSS}")
        say = print if trains else self._context.note
        if failed:
            say(f"The checkpoint has values that this run has no place for: {first_names(failed)}. They are dropped.")
        if unsaved:
            say(f"The checkpoint could not hold {first_names(list(unsaved))}. The result may differ.")
        self._saved = {}  # It may be large.

    def _is_here(self, name: str) -> bool:
        """False for a value of a callback that this job does not have."""
        return name.startswith(tuple(f"{root}." for root in self._roots))

    def _new_generators(self, owners: Mapping[str, Any]) -> dict[str, Any]:
        """It runs in each step, so it looks only at the owners' own attributes."""
        found = {
            f"{name}.{key}": value
            for name, owner in owners.items()
            for key, value in attributes_of(owner).items()
            if type(value) in GENERATORS and id(value) not in self._known
            if all(value is not each for each in self._generators.values())
        }
        names = {id(found[name]): name for name in sorted(found)} if self._seeds_generators else {}
        return {name: found[name] for name in names.values()}

    def after_step(self) -> None:
        """Looks for a generator that the step has made. In the modules, it does so only once."""
        modules, self._modules = self._modules, {}
        self._require_one_slot(self._new_generators(modules))
        if self._new_generators(self._owners):
            with self.unseeded():
                pass

    def _require_one_slot(self, made: Mapping[str, Any]) -> None:
        if made and self._context.slots > 1:
            why = "It was drawn from before it could be seeded from the position, so the result depends on the slots."
            fix = "Make it in __init__. If you seed it for each batch, keep it in a local variable."
            raise refusal(f"the generator in {first_names(list(made))} was made during a pass", why, fix)

    def _seed(self) -> None:
        self._own_states = {name: state_of(each) for name, each in self._generators.items()}
        own_generators.update(self._generators)

    @property
    def generator_states(self) -> dict[str, Any]:
        """Where the generators' own sequences stand. Setting it takes them back to an earlier value."""
        return self._own_states

    @generator_states.setter
    def generator_states(self, states: dict[str, Any]) -> None:
        self._own_states, self._generators = states, {name: self._generators[name] for name in states}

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
            self._require_one_slot(made := self._new_generators(self._owners))
            self._generators |= made
            yield
            self._generators |= self._new_generators(self._owners)
        finally:
            self._seed()

    def state_dict(self) -> dict[str, Any]:
        """Call it inside `unseeded`. It names what cannot be saved, once."""
        changes, unsaved = self._values.changes(self._max_bytes)
        unsaved = {redact(name): why for name, why in unsaved.items()}
        lost = self._values.lost
        for why in dict.fromkeys(why for name, why in unsaved.items() if name not in self._named):
            names = [name for name in unsaved if unsaved[name] == why and name not in self._named]
            fix = _FIX + " A resume is refused without allow_lost_state=true." * any(map(lost.__contains__, names))
            print(f"Checkpoints lack {first_names(names)}, which has changed, because {why}.\n  {fix}", flush=True)
        if new := [name for name in self._values.new_generators if name not in self._named | self._generators.keys()]:
            print(
                f"The generator in {first_names(new)} was made after on_start, so it is not seeded from the position. "
                "If the loss draws from it, the result depends on the slots.\n  Make it in on_start."
            )
        self._named.update(unsaved, new)
        return {"changes": changes, "unsaved": unsaved, "lost": lost, "seeds_generators": self._seeds_generators}


def changed_names(saved: Mapping[str, Any]) -> list[str]:
    """The attributes in an entry that may matter without training. Modes, `requires_grad` and generators do not."""
    changes = (name.rpartition(" ") for name in saved.get("changes", ()))
    names = [name for name, _, action in changes if action not in ("requires_grad", "state")]
    attributes = {name.partition("[")[0] for name in (*names, *saved.get("lost", ()))}
    return sorted(name for name in attributes if not name.endswith(".training"))


def _saved_tensors(model: torch.nn.Module) -> Iterator[torch.Tensor]:
    yield from model.parameters()
    for module in model.modules():
        unsaved = unsaved_buffer_names(module)
        yield from (each for name, each in own_buffers(module).items() if each is not None and name not in unsaved)

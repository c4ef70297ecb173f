"""Keeping what a forward pass changes equal on all ranks, unchanged by a skipped step, and in the checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from launcher.distributed.context import Context
from launcher.distributed.forward_collectives import ForwardCollectives
from launcher.model.master_weights import MasterWeights
from launcher.model.places import Place, broadcast, broadcast_in_place, different, fingerprint, is_dense, layout_of
from launcher.model.state import running_stats
from launcher.model.state.buffers import BufferCopies
from launcher.model.state.search import ModelPlaces, Search


@dataclass
class _Findings:
    """What is known about the model. It is saved, so that a resumed run acts as an uninterrupted one."""

    updates: dict[str, int] = field(default_factory=dict)  # by phase
    changing: dict[str, str] = field(default_factory=dict)  # the phase in which each place was found
    times_found: dict[str, int] = field(default_factory=dict)
    search_again: dict[str, bool] = field(default_factory=dict)  # by phase
    can_take_turns: dict[str, bool] = field(default_factory=dict)  # by phase: it is known to have no collectives


class ForwardState:
    """The state that a model's forward pass changes. All ranks must make the same calls.

    The buffers of the `state_dict` always count as such. Other places count once a search has seen them change. A
    search reads the whole model, so it runs only in a phase's updates 1, 8, 64 and so on, and after a new finding.

    After a step, all ranks get the values of rank 0, as in DDP. Changes of weights are merged. If `ordered`, the result
    does not depend on the number of ranks: running statistics are averaged, and for other state the ranks take turns.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        weights: MasterWeights,
        collectives: ForwardCollectives,
        context: Context,
        ordered: bool,
    ) -> None:
        self._weights, self._collectives, self._context, self._ordered = weights, collectives, context, ordered
        self._places = ModelPlaces(model)
        everything = self._places.all.items()
        self._buffers = {key: p for key, p in everything if p.is_in_state_dict and not p.is_parameter}
        self._stats = {k: p for k, p in self._buffers.items() if p.name in running_stats.NAMES and p.get() is not None}
        self._copies = BufferCopies(self._buffers, self._stats, context)
        self._averaged = None
        if ordered and self._stats:
            self._averaged = running_stats.AveragedStats([*self._stats.values()], context)
        # An embedding with `max_norm` shortens the rows that it looks up. Merging those gives the plain loop's result.
        embeddings = (m for m in model.modules() if isinstance(m, torch.nn.Embedding | torch.nn.EmbeddingBag))
        limited = {id(module.weight) for module in embeddings if module.max_norm is not None}
        self._embeddings = [key for key, place in everything if id(place.get()) in limited]
        self._findings = self._first_findings()
        self._phase, self._has_printed_note = "", False
        self._start: dict[str, Any] = {}
        self._search: Search | None = None
        self._has_searched = False
        self._found: set[str] = set()  # in this step
        self.may_have_replaced = False  # whether the last `commit` may have put other tensors into the model
        self._is_rewound = self._has_whole_step_pass = False

    def _first_findings(self) -> _Findings:
        return _Findings(changing=dict.fromkeys(self._embeddings, ""), times_found=dict.fromkeys(self._embeddings, 2))

    def _place(self, key: str) -> Place:
        place = self._places.find(key)
        assert place is not None
        return place

    def _changing(self, parameters: bool) -> dict[str, Place]:
        return {key: place for key in self._findings.changing if (place := self._place(key)).is_parameter == parameters}

    @property
    def found_keys(self) -> list[str]:
        """The names of the places that a forward pass has been seen to change."""
        return list(self._findings.times_found)

    @property
    def takes_turns(self) -> bool:
        """Whether the micro-batches must run one after another, each inside `turn`."""
        return self._needs_turns and self._findings.can_take_turns.get(self._phase, False)

    @property
    def _needs_turns(self) -> bool:
        return bool(self._findings.changing) and self._ordered and self._context.size > 1 and not self._collectives.seen

    # One step: begin, the micro-steps, has_news, and then either restore, or merge_weights and commit.

    def begin(self, phase: str) -> None:
        findings, self._phase, self._found = self._findings, phase, set()
        self._start = self._copies.save(findings.changing)
        self._start |= {key: self._place(key).copy() for key in findings.changing if key not in self._start}
        number = findings.updates.get(phase, 0) + 1
        is_power_of_8 = number.bit_count() == 1 and number.bit_length() % 3 == 1
        self._has_searched = is_power_of_8 or findings.search_again.get(phase, False)
        self._search = Search(self._places, self._start, self._stats, self._ordered) if self._has_searched else None
        self._begin_stats()

    def _begin_stats(self) -> None:
        if self._averaged:
            self._averaged.begin()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Each rank goes on from the state that the rank before it has left, and all end with the last rank's."""
        places, context = [self._place(key) for key in self._findings.changing], self._context
        for source in range(context.rank):
            broadcast(places, source, context)
        with self._collectives.forbidden(_NO_COLLECTIVE_IN_TURNS):
            yield
        for source in range(context.rank, context.size):
            broadcast(places, source, context)

    def after_micro_step(self, ran: bool) -> None:
        if self._averaged and self._is_rewound:
            self._averaged.undo()
        elif self._averaged:
            self._averaged.after_micro_step(ran)

    def after_whole_step_pass(self) -> None:
        """Comes after a pass that all ranks run on the same input, once per step."""
        self._has_whole_step_pass = True
        if self._averaged:
            self._averaged.after_whole_step_pass()

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """For running the step's micro-batches again. They start as they did, and what they change now is undone."""
        start, search = dict(self._start), self._search
        for key in search.changed() - start.keys() if search else ():
            assert search is not None
            if key in search.old or not self._place(key).is_parameter:
                start[key] = search.old_value(key)
        end = {key: self._place(key).copy() for key in start}
        for key, value in start.items():
            self._place(key).put(value)
        self._is_rewound = True
        try:
            yield
        finally:
            self._is_rewound = False
            for key, value in end.items():
                self._place(key).put(value)

    def has_news(self) -> bool:
        """Whether this rank has found changes. If any rank has, all must call `share_news`."""
        suspects = self._copies.perhaps_changed(values=self._ordered)
        if self._search:
            self._found = self._search.changed()
        elif suspects:
            unknown = set(suspects).difference(self._findings.changing, self._stats)
            pairs = {key: (self._start[key], self._buffers[key].get()) for key in unknown}
            if self._ordered:
                self._found |= different(pairs)
            else:  # The values are broadcast in any case, so only a new shape matters. That needs no wait for the GPU.
                self._found |= {key for key, (old, new) in pairs.items() if layout_of(old) != layout_of(new)}
        return bool(self._found or self._copies.written) or (self._needs_turns and not self.takes_turns)

    def share_news(self) -> bool:
        """Returns whether the step must be restored and run again, with the ranks taking turns."""
        findings, took_turns = self._findings, self.takes_turns
        found, written = zip(*self._context.gather((self._found, self._copies.written)), strict=True)
        self._found, self._copies.written = set().union(*found), set().union(*written)
        new = sorted(self._found - findings.changing.keys())
        for key in new:
            findings.changing[key] = self._phase
            if self._search and key not in self._start:
                if key in self._search.old or not self._place(key).is_parameter:
                    self._start[key] = self._search.old_value(key)
                else:  # A large weight has no copy, so its first change cannot be undone or merged.
                    if self._context.size > 1:
                        broadcast_in_place([self._place(key).get()], 0, self._context)
                    self._start[key] = self._place(key).copy()
        findings.can_take_turns[self._phase] = self._needs_turns
        return self._needs_turns and (bool(new) or not took_turns)

    def restore(self, weights: bool = True) -> None:
        """Goes back to the start of the step. Without `weights`, those count as the start as they are now."""
        if not weights:
            self._start |= {key: place.copy() for key, place in self._changing(parameters=True).items()}
        restored = self._copies.restore()
        for key, value in self._start.items():
            if key not in restored:
                self._place(key).put(value)
        self._begin_stats()

    def merge_weights(self) -> None:
        """Comes before the update. Each element gets the mean change of the ranks that have changed it."""
        self._search = None
        for key, place in self._changing(parameters=True).items():
            weight, start = place.get().detach(), self._start[key]
            if self._context.size > 1 and not self.takes_turns:
                exact = start.to(torch.promote_types(start.dtype, torch.float32))
                has_changed = weight != start
                sums = torch.stack([torch.where(has_changed, weight - exact, 0), has_changed.to(exact.dtype)])
                with self._context.collective:
                    dist.all_reduce(sums)
                weight.copy_(torch.where(sums[1] == 0, exact, exact + sums[0] / sums[1]))
            self._weights.follow_change(place.get())

    def commit(self) -> None:
        """Ends a step that was applied."""
        findings, context = self._findings, self._context
        self.may_have_replaced = bool(findings.changing)
        findings.updates[self._phase] = findings.updates.get(self._phase, 0) + 1
        if self._collectives.seen:
            findings.can_take_turns.clear()
        for key in self._found:
            findings.times_found[key] = findings.times_found.get(key, 0) + 1
        if context.size > 1 and findings.changing and not self._has_printed_note:
            self._print_note()
        if self._averaged:
            self._averaged.commit()
        if context.size > 1 and not self._ordered and self._buffers:
            self._copies.broadcast(findings.changing)
        if context.size > 1 and findings.changing and not self.takes_turns:
            broadcast([*self._changing(parameters=False).values()], 0, context)
        if self._has_searched:
            # What changed only once, such as a cache that was filled, needs no work in later steps.
            for key, phase in list(findings.changing.items()):
                if phase == self._phase and key not in self._found and findings.times_found.get(key, 0) < 2:
                    del findings.changing[key]
        if self._has_searched or self._found:
            findings.search_again[self._phase] = any(findings.times_found[key] == 1 for key in self._found)
        self._start = {}
        self._copies.end_step()

    def _print_note(self) -> None:
        findings, context = self._findings, self._context
        keys = [key for key in findings.changing if self.takes_turns or key not in self._embeddings]
        if not any(findings.times_found.get(key, 0) > 1 or self._place(key).is_in_state_dict for key in keys):
            return
        # The model may keep its state equal by itself.
        if self._collectives.seen or (self._has_whole_step_pass and not self.takes_turns):
            if not self._found:
                return
            values = [self._place(key).get() for key in keys]
            ranks = context.gather([repr(fingerprint(v).item() if is_dense(v) else v) for v in values])
            if not (keys := [key for key, *each in zip(keys, *ranks, strict=True) if len(set(each)) > 1]):
                return
        self._has_printed_note = True
        if context.rank == 0:
            print(_describe(keys, self.takes_turns, self._collectives.seen), flush=True)

    # Outside a step

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Afterwards the state is as it was."""
        keys = [*self._buffers, *self._findings.changing, *self._findings.times_found]
        saved = {key: self._place(key).copy() for key in dict.fromkeys(keys)}
        try:
            yield
        finally:
            for key, value in saved.items():
                self._place(key).put(value)

    def state_dict(self) -> dict[str, Any]:
        """The findings, and the values of the state that is not in the model's `state_dict`."""
        places = {key: self._place(key) for key in self._findings.times_found}
        return asdict(self._findings) | {"values": {k: p.get() for k, p in places.items() if not p.is_in_state_dict}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = _Findings(**{key: value for key, value in state.items() if key != "values"})
        first = self._first_findings()
        saved.changing = first.changing | {k: v for k, v in saved.changing.items() if self._places.find(k)}
        saved.times_found = first.times_found | {k: v for k, v in saved.times_found.items() if self._places.find(k)}
        self._findings = saved
        for key, value in state["values"].items():
            if place := self._places.find(key):
                place.put(value)


_NO_COLLECTIVE_IN_TURNS = (
    "The forward pass has begun to call collectives, but the slots take turns, because it also changes the model's "
    "state and reproducible=true is set.\n  Use reproducible=false."
)


def _describe(keys: list[str], in_turns: bool, has_collectives: bool) -> str:
    shown = ", ".join(keys[:5]) + (f" and {len(keys) - 5} more" if len(keys) > 5 else "")
    if in_turns:
        return (
            f"The forward pass changes {shown}. With reproducible=true the slots therefore take turns, so more slots "
            "do not make this run faster."
        )
    turns = "" if has_collectives else "Add reproducible=true, with which the slots take turns, to avoid that. Or "
    return (
        f"The forward pass changes {shown}. Each slot sees only its own micro-batches, so the result depends on the "
        f"number of slots: after a step, all get the buffers and attributes of rank 0.\n  {turns}"
        f"{'combine' if turns else 'Combine'} the changes of all ranks in the forward pass, with torch.distributed. "
        "State that should differ between the ranks belongs in the recipe."
    )

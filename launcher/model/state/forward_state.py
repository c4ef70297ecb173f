"""Keeping what a forward pass changes equal on all ranks, unchanged by a skipped step, and in the checkpoint."""

import copy
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from launcher.distributed.context import Context
from launcher.distributed.forward_collectives import ForwardCollectives
from launcher.errors import TrainingError, first_names
from launcher.model.master_weights import MasterWeights
from launcher.model.places import Place, broadcast, broadcast_in_place, different, fingerprint, is_dense, layout_of
from launcher.model.state import messages, running_stats
from launcher.model.state.buffers import BufferCopies
from launcher.model.state.search import ModelPlaces, Search

# Weights of up to this size are copied to the host for a search, so that their first change can be undone.
_MAX_COPIED_BYTES = 1 << 29


@dataclass
class _Findings:
    """What is known about the model. It is saved, so that a resumed run acts as an uninterrupted one."""

    updates: dict[str, int] = field(default_factory=dict)  # by phase
    changing: dict[str, str] = field(default_factory=dict)  # the phase in which each place was found
    times_found: dict[str, int] = field(default_factory=dict)
    search_again: dict[str, bool] = field(default_factory=dict)  # by phase
    can_take_turns: dict[str, bool] = field(default_factory=dict)  # by phase: it is known to need them
    # A run that began without this keeps the values of rank 0, or if `ordered`, the mean change of running statistics.
    follows_one_process: bool = False


class ForwardState:
    """The state that a model's forward pass changes. All ranks must make the same calls.

    The buffers of the `state_dict` always count as such. Other places count once a search has seen them change. A
    search reads the whole model, so it runs only in a phase's updates 1, 8, 64 and so on, and after a new finding.

    The result is that of one process. Running statistics are rebuilt from each micro-batch's change, and for other
    state the ranks take turns: always if `ordered`, and otherwise in the steps that change it.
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
        self._running: running_stats.RunningStats | None = None
        self._is_small = sum(p.nbytes for p in model.parameters() if is_dense(p)) <= _MAX_COPIED_BYTES
        # An embedding with `max_norm` shortens the rows that it looks up. Merging those gives the plain loop's result.
        embeddings = (m for m in model.modules() if isinstance(m, torch.nn.Embedding | torch.nn.EmbeddingBag))
        limited = {id(module.weight) for module in embeddings if module.max_norm is not None}
        self._embeddings = [key for key, place in everything if id(place.get()) in limited]
        self._findings = self._first_findings()
        self._choose_stats()
        self._phase, self._has_printed_note = "", False
        self._start: dict[str, Any] = {}
        self._search: Search | None = None
        self._has_searched = False
        self._found: set[str] = set()  # in this step
        self.may_have_replaced = False  # whether the last `commit` may have put other tensors into the model
        self._moved: set[str] | None = None  # what this step's micro-batches have changed, once that is known
        self._is_rewound = False
        self._findings_at_start: _Findings | None = None  # once this step has had news

    def _first_findings(self) -> _Findings:
        return _Findings(
            changing=dict.fromkeys(self._embeddings, ""),
            times_found=dict.fromkeys(self._embeddings, 2),
            follows_one_process=True,
        )

    def _choose_stats(self) -> None:
        self.close()
        follows, context = self._findings.follows_one_process, self._context
        stats = {k: p for k, p in self._buffers.items() if p.name in running_stats.NAMES and p.get() is not None}
        self._stats = {key: place for key, place in stats.items() if not follows or running_stats.has_known_rule(place)}
        self._copies = BufferCopies(self._buffers, self._stats, context)
        if not follows:
            self._rebuilt = self._stats if self._ordered else {}
        elif context.size > 1 or self._ordered:  # SyncBatchNorm has seen all ranks' micro-batches by itself.
            self._rebuilt = {k: p for k, p in self._stats.items() if not isinstance(p.module, torch.nn.SyncBatchNorm)}
        else:
            self._rebuilt = {k: p for k, p in self._stats.items() if p.name in running_stats.SPECTRAL}
        if self._rebuilt:
            self._running = running_stats.RunningStats([*self._rebuilt.values()], context, self._ordered, not follows)

    def close(self) -> None:
        """Takes its hooks from the model."""
        if self._running:
            self._running.hooks.close()
        self._running = None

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
        return bool(self._findings.changing) and self._allows_turns

    @property
    def _allows_turns(self) -> bool:
        is_wanted = self._ordered or self._findings.follows_one_process
        return is_wanted and self._context.size > 1 and not self._collectives.seen

    @property
    def _turns_on_demand(self) -> bool:
        return self._allows_turns and not self._ordered

    @property
    def _handled(self) -> list[str]:
        """The buffers that become equal on all ranks in other ways than by the broadcast of all the others."""
        return [*self._findings.changing, *self._rebuilt]

    # One step: begin, the micro-steps, has_news, and then either restore, or share, merge_weights and commit.

    def begin(self, phase: str) -> None:
        findings, self._phase, self._found = self._findings, phase, set()
        self._findings_at_start = None
        self._start = self._copies.save(self._handled)
        self._start |= {key: self._place(key).copy() for key in findings.changing if key not in self._start}
        number = findings.updates.get(phase, 0) + 1
        is_power_of_8 = number.bit_count() == 1 and number.bit_length() % 3 == 1
        self._has_searched = is_power_of_8 or findings.search_again.get(phase, False)
        copy_weights = self._ordered or (self._allows_turns and self._is_small)
        self._search = Search(self._places, self._start, self._stats, copy_weights) if self._has_searched else None
        self._begin_passes()

    def _begin_passes(self) -> None:
        self._moved = None
        if self._running:
            self._running.begin()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Each rank goes on from the state that the rank before it has left, and all end with the last rank's."""
        places, context = [self._place(key) for key in self._findings.changing], self._context
        for source in range(context.rank):
            broadcast(places, source, context)
        has_failed = True
        try:
            with self._collectives.forbidden(messages.NO_COLLECTIVE_IN_TURNS):
                yield
            has_failed = False
        except (RuntimeError, MemoryError):
            # After running out of memory the step goes on, which it cannot if the others serve a sharded model.
            has_failed = context.before_waiting is not None
            raise
        finally:
            for source in () if has_failed else range(context.rank, context.size):
                broadcast(places, source, context)

    def after_micro_step(self, ran: bool) -> None:
        if self._running and self._is_rewound:
            self._running.undo()
        elif self._running:
            self._running.after_micro_step(ran)

    def before_whole_step_pass(self) -> None:
        """What only that pass changes needs no turns."""
        if self._turns_on_demand:
            self._moved = self._moved_so_far(self._search.changed() if self._search else set())

    def _moved_so_far(self, found: set[str]) -> set[str]:
        known = (key for key in self._findings.changing if key in self._start and key not in self._embeddings)
        moved = different({key: (self._start[key], self._place(key).get()) for key in known})
        return moved | found.difference(self._embeddings)

    def after_whole_step_pass(self) -> None:
        """Comes after a pass that all ranks run on the same input, once per step."""
        if self._running:
            self._running.after_whole_step_pass()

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
            # Comparing values waits for the GPU. `changed_on_device` does it without that.
            self._found |= self._different(suspects, values=self._ordered)
        has_news = bool(self._found or self._copies.written)
        if not self._turns_on_demand:
            return has_news or (self._needs_turns and not self.takes_turns)
        self._moved = self._moved_so_far(self._found) if self._moved is None else self._moved
        return has_news or bool(self._moved) != self.takes_turns

    def changed_on_device(self) -> torch.Tensor | None:
        """A flag that counts as `has_news`: a buffer has begun to change between two searches."""
        return self._copies.has_changed() if self._turns_on_demand and not self._search else None

    def _different(self, buffers: list[str], values: bool) -> set[str]:
        unknown = set(buffers).difference(self._findings.changing, self._stats)
        pairs = {key: (self._start[key], self._buffers[key].get()) for key in unknown}
        return (
            different(pairs) if values else {k for k, (old, new) in pairs.items() if layout_of(old) != layout_of(new)}
        )

    def share_news(self) -> bool:
        """Returns whether the step must be restored and run again, with the ranks taking turns."""
        self._findings_at_start = self._findings_at_start or copy.deepcopy(self._findings)
        findings, took_turns, moved = self._findings, self.takes_turns, bool(self._moved)
        if self._turns_on_demand and not self._search:
            late = self._different(self._copies.perhaps_changed(values=True), values=True)
            self._found, moved = self._found | late, moved or bool(late)
        found, written, moved_on = zip(*self._context.gather((self._found, self._copies.written, moved)), strict=True)
        self._found, self._copies.written = set().union(*found), set().union(*written)
        new = sorted(self._found - findings.changing.keys())
        for key in new:
            findings.changing[key] = self._phase
            if self._search and key not in self._start:
                if key in self._search.old or not self._place(key).is_parameter:
                    self._start[key] = self._search.old_value(key)
                elif self._allows_turns:
                    raise TrainingError(messages.CANNOT_UNDO.format(key))
                else:  # A large weight has no copy, so its first change cannot be undone or merged.
                    if self._context.size > 1:
                        broadcast_in_place([self._place(key).get()], 0, self._context)
                    self._start[key] = self._place(key).copy()
        findings.can_take_turns[self._phase] = self._needs_turns and (self._ordered or any(moved_on))
        return self.takes_turns and (bool(new) or not took_turns)

    def restore(self, weights: bool = True) -> None:
        """Goes back to the start of the step. Without `weights`, those count as the start as they are now."""
        if not weights:
            self._start |= {key: place.copy() for key, place in self._changing(parameters=True).items()}
        restored = self._copies.restore()
        for key, value in self._start.items():
            if key not in restored:
                self._place(key).put(value)
        self._begin_passes()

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

    def share(self) -> None:
        """Gives all ranks the buffers and attributes that the step's passes have led to."""
        findings, context = self._findings, self._context
        for key in self._found:
            findings.times_found[key] = findings.times_found.get(key, 0) + 1
        if self.takes_turns and not self._has_printed_note and (keys := self._lasting(findings.changing)):
            self._has_printed_note = True
            if context.rank == 0:
                print(messages.TURNS.format(first_names(keys)), flush=True)
        if self._collectives.seen and self._found and findings.follows_one_process:
            self._require_equal(self._lasting(self._changing(parameters=False)))
        if self._running:
            self._running.commit()
        if context.size > 1 and not self._ordered and self._buffers:
            self._copies.broadcast(self._handled)
        if context.size > 1 and findings.changing and not self.takes_turns:
            broadcast([*self._changing(parameters=False).values()], 0, context)

    def commit(self) -> None:
        """Ends a step that was applied."""
        findings = self._findings
        self.may_have_replaced = bool(findings.changing)
        findings.updates[self._phase] = findings.updates.get(self._phase, 0) + 1
        if self._collectives.seen:
            findings.can_take_turns.clear()
        if self._has_searched:
            # What changed only once, such as a cache that was filled, needs no work in later steps.
            for key, phase in list(findings.changing.items()):
                if phase == self._phase and key not in self._found and findings.times_found.get(key, 0) < 2:
                    del findings.changing[key]
        if self._has_searched or self._found:
            findings.search_again[self._phase] = any(findings.times_found[key] == 1 for key in self._found)
        self._start = {}
        self._copies.end_step()

    def _lasting(self, keys: Iterable[str]) -> list[str]:
        """Without those that may be a cache, which was filled once."""
        return [k for k in keys if self._findings.times_found.get(k, 0) > 1 or self._place(k).is_in_state_dict]

    def _require_equal(self, keys: list[str]) -> None:
        """A model that calls collectives cannot take turns, so it must keep its state equal by itself."""
        values = [self._place(key).get() for key in keys]
        ranks = self._context.gather([repr(fingerprint(v).item() if is_dense(v) else v) for v in values])
        if keys := [key for key, *each in zip(keys, *ranks, strict=True) if len(set(each)) > 1]:
            raise TrainingError(messages.DIFFERS.format(first_names(keys)))

    # After a fault

    def copied_values(self) -> list[Any]:
        """The values that the model now has in the places that `abandon_step` restores."""
        return [self._place(key).get() for key in self._start]

    def abandon_step(self, earlier: Collection[int]) -> None:
        """`restore` at any point before the update. `earlier` has the `id` of each tensor that the model had."""
        for key, value in self._start.items():
            if id(now := self._place(key).get()) in earlier and layout_of(now) == layout_of(value):
                if 0 not in now.stride():
                    now.data.copy_(value)
            else:
                self._place(key).put(value)
        if self._findings_at_start:
            vars(self._findings).update(vars(self._findings_at_start))

    @property
    def findings(self) -> dict[str, Any]:
        """Not a copy."""
        return vars(self._findings)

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
        self._choose_stats()
        for key, value in state["values"].items():
            if place := self._places.find(key):
                place.put(value)

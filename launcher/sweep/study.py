"""A search's Optuna study: where it is stored, its sampler, and asking and telling."""

import copy
import hashlib
import inspect
import json
import math
import sqlite3
import uuid
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import optuna
from hydra.utils import get_method, get_object, instantiate
from omegaconf import DictConfig, OmegaConf
from optuna.storages import BaseStorage, InMemoryStorage, RDBStorage, get_storage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy import NullPool

from launcher.config.compose.composer import reason_of
from launcher.errors import Refusal, TrainingError
from launcher.redaction import hide_override
from launcher.runs import folder as files
from launcher.sweep.folder import SEARCH_ID, STUDY, SweepFolder, identity
from launcher.sweep.search_settings import SearchSettings
from launcher.sweep.space import Space

# Each trial has these user attributes: the search that runs it, and the overrides that were chosen for it.
_OWNER, _OVERRIDES = "amp_launcher_search", "amp_launcher_overrides"
# Hydra's plugin has keys for these arguments of the samplers. Optuna has removed them, or has announced that.
_RETIRED = (
    *("consider_prior", "prior_weight", "consider_magic_clip", "consider_endpoints", "warn_independent_sampling"),
    *("n_ehvi_candidates", "x0", "sigma0", "restart_strategy", "inc_popsize"),
)


@dataclass
class Trial:
    """One of this search's trials. `is_told` once the study has its result, which is final."""

    number: int
    overrides: list[str]
    is_told: bool = False


class _SamplersView:
    """The storage as the sampler sees it.

    A trial that waits at a rung has no final result, but the sampler should learn from it. So it appears as pruned.
    The running trials of other searches do not appear, since a crash may have left them.
    """

    def __init__(self, storage: BaseStorage, owner: str) -> None:
        self._storage, self._owner = storage, owner
        self.paused: dict[int, list[float]] = {}  # the values at its rungs, by a trial's number

    def __getattr__(self, name: str) -> Any:
        return getattr(self._storage, name)

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        trials = list(map(self._shown, self._storage.get_all_trials(study_id, deepcopy)))
        if states is None:
            return trials
        trials = [each for each in trials if each.state in states]
        return [t for t in trials if t.state != TrialState.RUNNING or t.user_attrs.get(_OWNER) == self._owner]

    def _shown(self, trial: FrozenTrial) -> FrozenTrial:
        if values := self.paused.get(trial.number):
            trial = copy.copy(trial)
            trial.state, trial.value = TrialState.PRUNED, values[-1]
            trial.intermediate_values = dict(enumerate(values, 1))
        return trial


@contextmanager
def _optuna_errors() -> Iterator[None]:
    try:
        yield
    except (Refusal, TrainingError):
        raise
    except Exception as error:
        raise TrainingError(f"The Optuna search failed with {type(error).__name__}: {reason_of(error)}") from None


class Study:
    """The study of one search. `trials` are those that this sweep folder has asked for, also in earlier commands.

    A search is identified by its folder, its fixed overrides, the keys that it searches, and its `goal`.
    """

    @_optuna_errors()
    def __init__(
        self,
        settings: SearchSettings,
        space: Space,
        goal: tuple[str, str],
        folder: SweepFolder | None,
        warn: Callable[[str], None],
    ) -> None:
        """`goal` is the metric and the direction. Without a `folder`, nothing is stored."""
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._space, self._worst = space, -math.inf if goal[1] == "maximize" else math.inf
        self._extend = get_method(settings.custom_search_space) if settings.custom_search_space else None
        # A mistake in the sampler's settings must show before anything is stored.
        _make_sampler(settings.sampler, space, 0, warn)
        self._storage = _open_storage(settings.storage, folder) if folder else InMemoryStorage()
        what = [_search_id(folder) if folder else "", identity(space.fixed), sorted(space.distributions), goal]
        self._owner = hashlib.sha256(json.dumps(what).encode()).hexdigest()[:8]
        self.name = str(settings.study_name or f"search-{self._owner}")
        stored = optuna.create_study(
            storage=self._storage, study_name=self.name, direction=StudyDirection[goal[1].upper()], load_if_exists=True
        )
        if stored.direction.name.lower() != goal[1]:
            raise TrainingError(
                f"The study {self.name} is to {stored.direction.name.lower()}, and this search is to {goal[1]}.\n"
                "  Change objective.mode, or choose another hydra.sweeper.study_name."
            )
        earlier = stored.get_trials(deepcopy=False)
        self.earlier_trials = len(earlier)
        self.trials = [
            Trial(each.number, each.user_attrs[_OVERRIDES], each.state.is_finished())
            for each in earlier
            if each.user_attrs.get(_OWNER) == self._owner and self._is_usable(stored, each)
        ]
        self._view = _SamplersView(self._storage, self._owner)
        sampler = _make_sampler(settings.sampler, space, len(earlier), warn)
        self._study = optuna.load_study(study_name=self.name, storage=self._view, sampler=sampler)  # type: ignore[arg-type]
        # A sampler calls this when it has tried all values. Optuna's own method raises outside `study.optimize`.
        self._study.stop = self._stop  # type: ignore[method-assign]
        is_brute_force = isinstance(sampler, optuna.samplers.BruteForceSampler)
        if is_brute_force:
            self._space = space.as_choices()
        has_size = isinstance(sampler, optuna.samplers.GridSampler) or (is_brute_force and not self._extend)
        self.size = math.prod(map(len, space.grid().values())) if has_size else math.inf

    def _stop(self) -> None:
        self.size = len(self.trials)

    @staticmethod
    def _is_usable(study: optuna.Study, trial: FrozenTrial) -> bool:
        """Closes a trial that was cut off while its values were chosen."""
        if _OVERRIDES not in trial.user_attrs:
            study.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)
        return _OVERRIDES in trial.user_attrs and trial.state != TrialState.FAIL

    @_optuna_errors()
    def ask(self, paused: dict[int, list[float | None]], config: DictConfig) -> Trial:
        """`paused` has the results so far of the trials that wait at a rung. `config` is for `custom_search_space`."""
        self._view.paused = {number: self._or_worst(values) for number, values in paused.items()}
        try:
            asked = self._study.ask()
            asked.set_user_attr(_OWNER, self._owner)
            for key, _, value in (hide_override(text).partition("=") for text in self._space.fixed):
                asked.set_user_attr(key, value)
            self._space.suggest(asked)
            if self._extend:
                self._extend(config, asked)
        finally:
            self._view.paused = {}
        trial = Trial(asked.number, [f"{key}={'null' if each is None else each}" for key, each in asked.params.items()])
        asked.set_user_attr(_OVERRIDES, trial.overrides)
        self.trials.append(trial)
        return trial

    def tell_completed(self, trial: Trial, value: float | None, rungs: list[float | None]) -> None:
        self._tell(trial, TrialState.COMPLETE, self._or_worst([value]), rungs)

    def tell_pruned(self, trial: Trial, rungs: list[float | None]) -> None:
        self._tell(trial, TrialState.PRUNED, None, rungs)

    def discard(self, trial: Trial) -> None:
        """The sampler ignores this trial, and it does not count towards `n_trials` in a later command."""
        self._tell(trial, TrialState.FAIL, None, [])

    @_optuna_errors()
    def _tell(self, trial: Trial, state: TrialState, values: list[float] | None, rungs: list[float | None]) -> None:
        study_id = self._storage.get_study_id_from_name(self.name)
        trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, trial.number)
        # The step of a value is its rung, which is the same share of the length for all trials.
        for rung, value in enumerate(self._or_worst(rungs), 1):
            self._storage.set_trial_intermediate_value(trial_id, rung, value)
        self._study.tell(trial.number, values, state, skip_if_finished=True)
        trial.is_told = True

    @_optuna_errors()
    def best_as_yaml(self) -> str | None:
        """The text of optimization_results.yaml. None if no trial is completed."""
        if not self._study.get_trials(deepcopy=False, states=[TrialState.COMPLETE]):
            return None
        best = self._study.best_trial
        return OmegaConf.to_yaml({"name": "optuna", "best_params": best.params, "best_value": best.value})

    def _or_worst(self, values: list[float | None]) -> list[float]:
        return [self._worst if value is None else value for value in values]


def _search_id(folder: SweepFolder) -> str:
    """Tells this folder's trials from others in a shared storage, also after the folder was moved."""
    if not (stored := files.read_json(folder.path / SEARCH_ID)):
        files.write_json(folder.path / SEARCH_ID, stored := {"format": files.FORMAT, "id": uuid.uuid4().hex})
    return stored["id"]


def _open_storage(storage: Any, folder: SweepFolder) -> BaseStorage:
    if storage is not None:
        return get_storage(instantiate(storage, _convert_="all") if isinstance(storage, dict) else storage)
    # Each use opens the file anew, so the folder may be renamed meanwhile. Its name need not fit into a URL either.
    connect = {"creator": lambda: sqlite3.connect(folder.path / STUDY), "poolclass": NullPool}
    return get_storage(RDBStorage("sqlite://", engine_kwargs=connect))


def _make_sampler(
    section: dict[str, Any], space: Space, earlier_trials: int, warn: Callable[[str], None]
) -> optuna.samplers.BaseSampler:
    given = {key: value for key, value in section.items() if value is not None and key != "_partial_"}
    kind = get_object(given["_target_"])
    accepted = inspect.signature(kind).parameters
    if retired := [key for key in given if key in _RETIRED and key not in accepted]:
        warn(f"Ignoring hydra.sweeper.sampler.{', '.join(retired)}: {kind.__name__} has no such argument any more.")
    given = {key: value for key, value in given.items() if key not in retired}
    if kind is optuna.samplers.GridSampler:
        return kind(space.grid(), given.get("seed"))
    if kind is optuna.samplers.BruteForceSampler:
        space.grid()  # It refuses a space that cannot be listed.
    # With the same seed, a continued study would draw its first trials again. QMCSampler keeps its place by itself.
    if isinstance(given.get("seed"), int) and earlier_trials and kind is not optuna.samplers.QMCSampler:
        given["seed"] = int.from_bytes(hashlib.sha256(f"{given['seed']} {earlier_trials}".encode()).digest()[:3], "big")
    return instantiate(given, _convert_="all")

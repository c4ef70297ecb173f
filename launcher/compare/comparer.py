"""The comparer's Python interface, modelled on that of pytorch-pfn-extras."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import torch

from launcher.compare.comparison import CompareFunction, CompareOptions, Comparison
from launcher.compare.engines import Evaluator, pack_data, plan_of
from launcher.compare.tolerance import Mismatch
from launcher.errors import refusal
from launcher.launch.forkserver.client import warm_servers


def get_default_comparer(rtol: float = 1e-4, atol: float = 0.0, equal_nan: bool = True) -> CompareFunction:
    """A `compare_fn` that requires `|b - a| <= atol + rtol * |a|` of every element."""

    def compare(name_a: str, name_b: str, key: str, a: Any, b: Any) -> None:
        try:
            torch.testing.assert_close(
                torch.as_tensor(b), torch.as_tensor(a), rtol=rtol, atol=atol, equal_nan=equal_nan, check_dtype=False
            )
        except AssertionError as error:
            raise Mismatch(f"{key} differs between {name_a} and {name_b}: {error}") from None

    return compare


class ModelComparer:
    """Runs jobs in lockstep and compares them with the first.

    An engine is a config from `launcher.testing.load_config`, overrides in a list or a string, a dict of
    `launcher.train`'s settings, or an `Evaluator` of one of these. `to_compare_keys` are regular expressions, matched
    from the start of the `state_dict`'s names.

    `compare_fn(name_a, name_b, key, a, b)` gets tensors from jobs that train independently, and raises on a
    difference. Without it, each job starts every step from the baseline's weights, and the dtypes set the tolerance.
    `gradients` and `outputs` add tensors under `grad:NAME` and `output:NAME`. By default, gradients are compared only
    if there is no `compare_fn`.
    """

    def __init__(
        self,
        engines: Mapping[str, Any],
        to_compare_keys: str | Sequence[str] | None = None,
        *,
        compare_fn: CompareFunction | None = None,
        concurrency: int | None = None,
        gradients: bool | None = None,
        outputs: bool = False,
    ) -> None:
        if len(engines) < 2:
            raise refusal(
                f"a comparison of {len(engines)} engine(s)",
                "It needs a baseline and at least one other engine.",
                "Add one.",
            )
        kinds = {isinstance(engine, Evaluator) for engine in engines.values()}
        if len(kinds) > 1:
            raise refusal(
                "comparing training jobs with evaluators",
                "A training step cannot be compared with a validation batch.",
                "Wrap all engines in Evaluator, or none.",
            )
        _require_count("concurrency", concurrency)
        self._plans = {name: plan_of(engine) for name, engine in engines.items()}
        keys = [to_compare_keys] if isinstance(to_compare_keys, str) else to_compare_keys
        if keys is not None and not keys:
            raise refusal("to_compare_keys is empty", "Nothing would be compared.", "Use None for every tensor.")
        self._options: dict[str, Any] = {
            "keys": keys,
            "compare_fn": compare_fn,
            "concurrency": concurrency,
            "gradients": compare_fn is None if gradients is None else gradients,
            "outputs": outputs,
            "evaluates": kinds.pop(),
        }
        self.notes: list[str] = []
        self.largest_errors: dict[str, dict[str, float]] = {}

    def compare(self, loaders: Mapping[str, Any] | None = None, n_iters: int | None = None) -> None:
        """Compares every `n_iters`-th step, and raises at the first difference.

        `loaders` maps engines' names to a dataset, or to a DataLoader whose dataset and collation are used.
        Afterwards `largest_errors` has each variant's largest relative error by tensor, and `notes` has remarks.
        """
        _require_count("n_iters", n_iters)
        if unknown := [name for name in loaders or () if name not in self._plans]:
            raise refusal(f"loaders[{unknown[0]!r}]", "No engine has that name.", f"Use {', '.join(self._plans)}.")
        data = {name: pack_data(loader) for name, loader in (loaders or {}).items()}
        comparison = Comparison(
            self._plans, CompareOptions(**self._options, every=n_iters or 1, data=data), warm_servers()
        )
        try:
            with closing(comparison.mismatches()) as mismatches:
                for mismatch in mismatches:
                    raise mismatch
        finally:
            self.notes = comparison.notes
            self.largest_errors = {name: drift.largest() for name, drift in comparison.drifts.items()}


def _require_count(name: str, value: int | None) -> None:
    if value is not None and not (isinstance(value, int) and value > 0):
        raise refusal(
            f"{name}={value}", f"{name} must be a whole number from 1, or None.", f"For example, use {name}=2."
        )

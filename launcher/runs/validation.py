"""The fields of a validation's record. With several validation sets, they are `NAME/loss`, `NAME/count` and so on."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from launcher.config.schema import Objective

# An event. The records alone do not tell a validation without a loss from one whose loss is NaN.
NO_OBJECTIVE = "no_objective"


def set_names(fields: Collection[str]) -> list[str]:
    """The names of the validation sets. It is empty for a single set, whose own metrics may contain a slash."""
    if "loss" in fields:
        return []
    return [name for name, _, rest in (field.partition("/") for field in fields) if rest == "loss"]


def count_fields(fields: Collection[str]) -> list[str]:
    """The fields that count the items of a set."""
    return [f"{name}/count" for name in set_names(fields)] or ["count"]


def metrics_of(record: Mapping[str, Any]) -> dict[str, Any]:
    """The losses and the metrics, without the step and the counts."""
    others = {"kind", "step", "count", *count_fields(record)}
    return {name: value for name, value in record.items() if name not in others}


def items_behind(record: Mapping[str, Any], field: str) -> Any:
    """The count of the set to which `field` belongs. None if there is no such set."""
    return record.get("count", record.get(f"{field.partition('/')[0]}/count"))


def objective_in(record: Mapping[str, Any], objective: Objective) -> float | None:
    """The objective's value in a record. None if it is missing or not finite."""
    value = record.get(objective.name_in(record))
    return value if isinstance(value, int | float) and math.isfinite(value) else None

"""Reading the state that an earlier release has saved. Other code sees only today's form."""

from typing import Any

_SCHEDULE = {"schedulers": [], "updates": 0, "epoch": 0, "full_rates": None, "objective": None}


def upgrade_entry(key: str, saved: Any) -> Any:
    """One top-level entry of a rank's state, as this release would have saved it."""
    match key:
        case "loader":
            return {"stream_checksum": None, "dataset_state": None} | saved
        case "learners":
            return {name: _phase(phase) for name, phase in saved.items()}
        case "optimizers":
            # Format 1 has no strides. Its weights had those that the model gives them.
            return {name: [{"strides": None} | piece for piece in pieces] for name, pieces in saved.items()}
    return saved


def _phase(saved: dict[str, Any]) -> dict[str, Any]:
    schedule = saved["scheduler"]
    if schedule is not None and not (isinstance(schedule, dict) and schedule.keys() == _SCHEDULE.keys()):
        schedule = _SCHEDULE | {"schedulers": [schedule]}  # The first release saved only its one scheduler.
    # Without its settings, a loss scale counts as that of the run's present settings.
    return (
        {"own_state": None, "ema_updates": None}
        | saved
        | {"scheduler": schedule, "scale": {"settings": {}} | saved["scale"]}
    )

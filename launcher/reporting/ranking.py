"""The order of runs in a table of results."""


def rank_key(status: str, rungs: int, objective: float | None, mode: str) -> tuple[bool, bool, int, float]:
    """Sorts completed runs first. Of the others, those that reached a later rung come first."""
    is_cut_short, sign = status != "completed", -1 if mode == "max" else 1
    return is_cut_short, objective is None, -rungs * is_cut_short, sign * (objective or 0)

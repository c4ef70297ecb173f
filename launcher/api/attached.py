"""The run state, by the name that some callers still use."""

from types import SimpleNamespace

from launcher.api.progress import current_run


def attached_to(recipe: object) -> SimpleNamespace:
    return SimpleNamespace(view=current_run())

"""Building the callbacks that the `callbacks` key names, or that `launcher.train` was given."""

from typing import Any

from launcher.api.callback import Callback
from launcher.api.recipe import refuse_clashes
from launcher.build.nested_targets import build_arguments
from launcher.config.arguments import FROM_PYTHON
from launcher.config.classes import check_call, load_class
from launcher.config.schema import Config
from launcher.config.targets import arguments_of
from launcher.errors import refusal


def build_callbacks(config: Config, given: dict[str, Any]) -> dict[str, Callback]:
    """`given` has objects or classes from Python by name, which are used in place of their `_target_`."""
    return {name: _build(name, spec, given.get(name), config.python_path) for name, spec in config.callbacks.items()}


def _build(name: str, spec: dict[str, Any], given: Any, folders: list[str]) -> Callback:
    key, spec = f"callbacks.{name}", dict(spec)
    what = f"{key}={spec['_target_']}"
    if spec.pop(FROM_PYTHON, False) and given is None:
        why = "It was given as an object from Python, so the config does not have its arguments."
        raise refusal(what, why, f"Give it to launcher.train again, or remove it with {key}=null.")
    arguments = arguments_of(spec)
    callback = load_class(key, spec["_target_"]) if given is None else given
    if isinstance(callback, type) and not issubclass(callback, Callback):
        raise refusal(what, f"{callback.__name__} is not a callback.", "Derive it from launcher.Callback.")
    if not isinstance(callback, Callback):
        check_call(key, callback, arguments)
        callback = callback(**build_arguments(key, callback, spec, folders))
    elif arguments:
        why = "The callback is an object, which has its arguments already."
        raise refusal(f"{key}.{next(iter(arguments))}", why, "Give its class, or pass the argument to its constructor.")
    kind = type(callback).__name__
    if not isinstance(callback, Callback):
        raise refusal(what, f"{kind} is not a callback.", "Derive it from launcher.Callback.")
    refuse_clashes(callback)
    return callback

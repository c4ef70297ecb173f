"""Telling the user's own keys from typos."""

from collections.abc import Collection, Iterator, Sequence

from launcher.config.tree.layers import Layer, Tree, is_own_key
from launcher.config.tree.references import Key, leaves, overlaps, referred_keys
from launcher.config.typed import translate
from launcher.errors import Problem, Refusal, nearest, refusal

_MOST_NAMED = 8


def accept_own_keys(
    tree: Tree, files: Sequence[Layer], command: Sequence[Layer], groups: Collection[str], notes: list[str]
) -> Tree:
    """The top-level keys of `tree` that an interpolation or a defaults list uses. Raises `Refusal` for a typo.

    `tree` is the layers, merged. `groups` are the keys that a defaults list has filled. Any other unknown key is left
    for the schema to refuse.
    """
    unknown = {name: value for name, value in tree.items() if is_own_key(name)}
    if not unknown:
        return {}
    from_files, typed = [layer.values for layer in files], [layer.values for layer in command]
    # An interpolation counts even if an override has replaced it.
    referred = {key for layer in [*from_files, *typed] for key in referred_keys(layer)}
    own = {name: value for name, value in unknown.items() if name in groups or any(name == k[0] for k in referred)}
    if "experiment" in groups and isinstance(own.get("experiment"), dict) and not _is_used(("experiment",), referred):
        why = "The file's keys are under `experiment`, where nothing uses them."
        raise refusal("experiment", why, "Make `# @package _global_` the first line of the file.")

    for name in groups:
        if any(isinstance(layer.get(name), str) for layer in typed) and isinstance(own.get(name), str):
            fix = "Give its folder with --config-dir, or the file that lists the group with config=FILE."
            raise refusal(f"{name}={own[name]}", f"{name} is a group that is not in Hydra's search path.", fix)

    declared = _declared_keys(own, from_files, groups)
    known = [".".join(key) for key in declared]
    problems = []
    for key, _ in leaves(unknown):
        if not _is_used(key, referred) and not _is_used(key, declared):
            text = ".".join(key)
            guess = nearest(text, known, 0.8)
            if guess or key[0] in own:
                fix = f"Did you mean {guess}?" if guess else f"Remove it, or use it as ${{{text}}}."
                problems.append(Problem(text, f"There is no key {text}. No interpolation uses it either.", fix))
    if problems:
        raise Refusal(*problems)
    notes += _notes_on_unused_keys(tree, own, referred, {key for layer in typed for key, _ in leaves(layer)})
    return own


def _is_used(key: Key, referred: Collection[Key]) -> bool:
    return any(overlaps(key, other) for other in referred)


def _declared_keys(own: Tree, from_files: Sequence[Tree], groups: Collection[str]) -> set[Key]:
    """The keys of a group's files, and those of the first file that has a section. Overrides only change these."""
    declared: set[Key] = set()
    for name in own:
        sections = [layer[name] for layer in from_files if name in layer]
        for section in sections if name in groups else sections[:1]:
            declared |= {key for key, value in leaves(section, (name,)) if len(key) > 1 or value not in (None, {})}
            declared |= {(name,)} if own[name] in (None, {}) else set()
    return declared


def _notes_on_unused_keys(tree: Tree, own: Tree, referred: set[Key], typed: set[Key]) -> Iterator[str]:
    """Names the keys that no file uses, and the typed ones whose interpolation has been replaced."""
    if not own:
        return
    values = dict(leaves(own))
    live = set(referred_keys({name: value for name, value in tree.items() if name not in own}))
    size = None
    while size != len(live):
        size = len(live)
        live |= {found for key in values if _is_used(key, live) for found in referred_keys(values[key], key)}
    unused = [key for key in values if not _is_used(key, live if key in typed else referred)]
    unused = [key for key in unused if values[key] is not None and not key[-1].startswith("_")]
    ours = {key: translate(".".join(key), values[key]) for key in unused}
    # Those come first that the user most likely expects to have an effect.
    unused.sort(key=lambda key: (key not in typed, not ours[key]))
    names = [".".join(key) + (f" (the launcher's is {ours[key]})" if ours[key] else "") for key in unused[:_MOST_NAMED]]
    if names:
        more = f", and {len(unused) - len(names)} more" if len(unused) > len(names) else ""
        yield f"No interpolation uses these keys, so they have no effect: {', '.join(names)}{more}."

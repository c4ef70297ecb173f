"""From overrides and files to one checked `Config`."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from launcher.config.arguments import BUILT_IN_PATHS, check_arguments, unquote_numbers
from launcher.config.cluster import Cluster, adopt_cluster
from launcher.config.compose.completion import (
    complete,
    notes_on_ignored_keys,
    notes_on_pruning,
    refuse_urls,
    require_local,
)
from launcher.config.compose.groups import (
    default_layers,
    expand_choices,
    file_layers,
    recipe_target,
    without_other_recipes,
)
from launcher.config.compose.own_keys import accept_own_keys
from launcher.config.compose.own_values import (
    expand_aliases,
    with_own_values,
    without_bases,
    without_own_references,
)
from launcher.config.compose.quoting import path_override
from launcher.config.compose.stored_config import read_stored_config
from launcher.config.determined.experiment import import_experiment
from launcher.config.determined.search import DeterminedSearch
from launcher.config.hydra.files import BUILT_IN, GROUPS, ConfigFiles
from launcher.config.hydra.job import JobCallbacks, SweepCallbacks
from launcher.config.hydra.settings import (
    as_layer,
    concerns_one_job,
    load_hydra_settings,
    notes_on_unused_settings,
    with_output_dir,
)
from launcher.config.last_run import fitted_micro_batch_size, newest_run
from launcher.config.lightning import check_lightning_keys
from launcher.config.rules import PATHS, check_rules
from launcher.config.schema import Config, flatten, show
from launcher.config.secrets import escape, mark_secrets, missing_secrets, notes_on_typed_secrets, restore_typed_secrets
from launcher.config.tree.environment import mark_environment
from launcher.config.tree.interpolation import interpolate
from launcher.config.tree.layers import Layer, Tree, delete, merge, nest, stack, without_derived_values
from launcher.config.typed import build_config
from launcher.config.upgrade import upgrade_config
from launcher.config.yaml_file import MAX_DIGITS, read_yaml
from launcher.errors import Refusal, nearest, refusal
from launcher.object_store import join_url
from launcher.os_errors import refusing_os_errors
from launcher.redaction import hide_override, remember_secret_variables, remember_secrets_in

# Hydra's grammar would reject or reinterpret an ordinary path with spaces, brackets or an accent.
_PATH_KEYS = (*PATHS, "config", "determined", "run_dir", "upload_to", "recipe", "hydra.run.dir", "hydra.sweep.dir")


@dataclass(frozen=True)
class Request:
    """The inputs of a config: what the user typed, and in `layers` settings from Python, which override all else."""

    overrides: Sequence[str] = ()
    config_dirs: Sequence[Path] = ()
    config_name: str | None = None
    script_args: Sequence[str] = ()
    layers: Sequence[Tree] = ()
    cluster: Cluster = field(default_factory=Cluster)
    in_sweep: bool = False
    # In a sweep: the overrides of Hydra's own settings, which are not among a job's overrides, and `hydra.job.num`.
    hydra_overrides: Sequence[str] = ()
    job_number: int | None = None
    job_folder: str | None = None  # in a sweep: the job's subfolder, which it also gets under `upload_to`


@dataclass(frozen=True)
class Composed:
    """A finished config, with notes for the user about settings that it ignores."""

    config: Config
    notes: list[str]
    hydra: DictConfig | None = None  # Hydra's own settings, if any are given or used

    @property
    def multirun(self) -> bool:
        """Whether the files or overrides set Hydra's own `hydra.mode=MULTIRUN`."""
        return self.hydra is not None and self.hydra.hydra.mode == RunMode.MULTIRUN

    def callbacks(self, sweep: SweepCallbacks | None = None) -> JobCallbacks | None:
        """Builds the job's `hydra.callbacks`, if it has any. Raises `Refusal`."""
        if self.hydra is None or not self.hydra.hydra.callbacks:
            return None
        with hydra_errors():
            return JobCallbacks(self.hydra, self.config, sweep)


def compose(request: Request, check: bool = True) -> Composed:
    """Precedence: schema, the recipe's YAML, the user's files, the command line. Raises `Refusal`."""
    with hydra_errors():
        notes: list[str] = []
        tree, own, typed = _resolve(request, notes)
        config, problems = build_config(tree)
    problems += missing_secrets(tree) if check else []
    config, conflicts = adopt_cluster(unquote_numbers(complete(config)), request.cluster)
    if config.resume == "auto" and config.run_dir is None and request.cluster.job_id:
        config = replace(config, run_dir=os.path.abspath(f"outputs/slurm-{request.cluster.job_id}"))
    if check:
        problems += [*conflicts, *check_rules(config), *check_arguments(config)]
        problems += check_lightning_keys(config, typed)
    if problems:
        raise Refusal(*problems)
    notes += [request.cluster.note] if request.cluster.note else []
    notes += notes_on_pruning(config, request.in_sweep or (own is not None and own.hydra.mode == RunMode.MULTIRUN))
    return Composed(config, notes + notes_on_ignored_keys(config), own)


@contextmanager
def hydra_errors() -> Iterator[None]:
    """Turns the errors of Hydra and OmegaConf into refusals."""
    try:
        yield
    except MissingConfigException as error:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        options = list(error.options or [])
        guess = nearest(name, options)
        fix = f"Did you mean {group}={guess}?" if guess else f"Choose from {', '.join(options)}." if options else ""
        if "\xa0" in name:
            fix = "The name has a no-break space (U+00A0), as text from a web page may. Use an ordinary space."
        what = f"{group}={name}" if group else f"the config {name}"
        raise refusal(what, "There is no such config.", fix or "Check its name, and --config-dir.") from None
    except (HydraException, OmegaConfBaseException) as error:
        key = getattr(error, "full_key", None)
        raise refusal(
            key or "the config cannot be composed", reason_of(error), "Correct that value or override."
        ) from None


def reason_of(error: BaseException) -> str:
    """The error's message with those of its causes. Hydra puts the reason after the first line, or in a cause."""
    lines: list[str] = []
    cause: BaseException | None = error
    while cause is not None:
        # OmegaConf ends a message with the key and its type, and Hydra with advice about its own stack traces.
        text = re.split(r"\n\s*(?:full_key:|See https://hydra|Set the environment variable HYDRA)", str(cause))[0]
        lines += [line.strip() for line in text.splitlines() if line.strip() and line.strip() not in " ".join(lines)]
        cause = cause.__cause__
    return "\n  ".join(lines) or type(error).__name__


def quote_paths(override: str) -> str:
    """The override, with quotes around a path or non-ASCII text that Hydra's grammar would not accept."""
    key, equals, value = override.partition("=")
    is_path = key.lstrip("+") in _PATH_KEYS or key.lstrip("+") in [f"recipe.{name}" for name in BUILT_IN_PATHS]
    unparsable = re.search(r"[^\x21-\x7e]|[()\[\]{}=&;#!~]", value) and not re.match(r"['\"{]|choice\(|glob\(", value)
    # An apostrophe inside a name, as in o'q. After a comma, it starts a quoted value of a sweep.
    has_apostrophe = re.fullmatch(r"[^'\",]+['\"][^,]*", value)
    plain_words = not re.search(r"[,'\"\[{(]", value) and re.search(r"[^\x20-\x7e]", value)
    has_reference = re.search(r"\$\\?\{", value)  # A sweeper escapes its brace.
    if equals and ((is_path and (unparsable or has_apostrophe) and not has_reference) or plain_words):
        return f"{key}={QuotedString(value, Quote.single).with_quotes()}"
    return override


def parse_overrides(overrides: Sequence[str]) -> list[Override]:
    parser, parsed = OverridesParser.create(), []
    remember_secrets_in(overrides)
    remember_secret_variables()
    for text in overrides:
        if re.search(rf"[=,:\[(][-+]?[\d_]{{{MAX_DIGITS + 1},}}($|[,\])}}])", text):
            why = f"A number may have up to {MAX_DIGITS} digits."
            raise refusal(text.partition("=")[0], why, "Correct it, or put it in quotes if it is text.")
        try:
            parsed += parser.parse_overrides([quote_paths(text)])
        except (HydraException, RecursionError):
            fix = "Write KEY=VALUE, and put a value with special characters in quotes, as in \"key='a (b)'\"."
            raise refusal(hide_override(text), "That is not an override.", fix) from None
    return parsed


def open_files(request: Request, overrides: Sequence[Override]) -> tuple[ConfigFiles, list[Path]]:
    """Hydra's search path for this request, and the files of `config=` that can be read without Hydra."""
    folders, names, plain = list(request.config_dirs), [], []
    if request.config_name is not None:
        names.append(request.config_name.removesuffix(".yaml"))
    for override in overrides:
        if override.key_or_group == "config" and not override.is_sweep_override():
            require_local("config", override.value())
            path = Path(str(override.value())).expanduser()
            tree = read_yaml(path)
            if not (tree or path.stat().st_size):
                raise refusal(f"config={path}", "That file is empty.", "Check that it was saved, or leave it out.")
            if {"defaults", "hydra"}.isdisjoint(tree):
                plain.append(path)
            else:
                # Several folders may have a config.yaml, and the first one is used.
                folders.insert(0 if path.stem == "config" else len(folders), path.parent)
                names.append(path.name.removesuffix(".yaml"))
    folders = [folder for folder in folders if folder.resolve() != BUILT_IN.resolve()]
    with_root = [folder for folder in folders if (folder / "config.yaml").is_file()]
    if not with_root:
        names = [name for name in names if name != "config"]
    elif request.config_name is None and with_root[0] in request.config_dirs:
        names.insert(0, "config")
    return ConfigFiles(folders, list(dict.fromkeys(names))), plain


def is_hydra_choice(files: ConfigFiles, override: Override) -> bool:
    """Whether the override is for Hydra itself: its own settings, or a group other than the schema's."""
    key = override.key_or_group
    is_own_group = key not in GROUPS or override.package is not None
    return key.startswith(("hydra.", "hydra/")) or (is_own_group and bool(files.options(key)))


@dataclass(frozen=True)
class Merged:
    """All layers of a request in one tree, whose interpolations are not resolved yet."""

    tree: Tree
    own_keys: Tree  # the part of the tree that only interpolations use
    typed: Tree  # the part that the command line or Python gave
    files: ConfigFiles
    overrides: list[Override]
    saved_runs: list[Path]
    search: DeterminedSearch | None  # of the file in `determined=`


def merge_layers(request: Request, notes: list[str]) -> Merged:
    overrides = parse_overrides(request.overrides)
    for override in overrides:
        if override.is_sweep_override():
            raise refusal(
                hide_override(str(override.input_line)),
                "That is a sweep.",
                "Add -m, or quote it if it is a single value.",
            )
    files, plain = open_files(request, overrides)
    for_hydra = [str(item.input_line) for item in overrides if is_hydra_choice(files, item)]
    values = [item for item in overrides if item.input_line not in for_hydra and item.key_or_group != "config"]

    # As in Hydra, group choices are applied before values, whatever their order on the command line.
    typed: Tree = {}
    choices = [nest(item.key_or_group, item.value()) for item in values if item.key_or_group in GROUPS]
    for item in values:
        if item.key_or_group not in GROUPS and not item.is_delete():
            typed = merge(typed, nest(item.key_or_group, item.value()))
    from_files = [*file_layers(files, for_hydra), *expand_choices(files, map(_own_file, plain))]
    from_command = expand_choices(files, map(Layer, [*choices, typed, *request.layers]))

    given = stack([*from_files, *from_command])
    if given.get("resume") == "last":
        notes.append(f"resume=last is {(newest := newest_run())}.")
        from_command = [*from_command, Layer({"resume": escape(str(newest))})]
        given = given | {"resume": str(newest)}
    require_local("determined", given.get("determined"))
    base = expand_choices(files, _resumed_config(given, request.cluster))
    from_files, from_command = (expand_aliases(layers, given) for layers in (from_files, from_command))
    chosen = [*base, *from_files, *from_command]
    defaults = default_layers(files, chosen)
    search = None
    if given.get("determined"):
        path = Path(str(given["determined"])).expanduser()
        experiment, search = import_experiment(path, stack([*defaults, given]), flatten(typed), notes)
        from_files += expand_choices(files, [Layer(experiment)])
    layers = [*defaults, *without_other_recipes([*base, *from_files, *from_command], recipe_target(chosen))]
    tree = stack(layers)
    # Again, for the keys that the recipe's own YAML has.
    tree = stack(expand_aliases(layers, tree)) if "${" in str(tree) else tree
    for item in values:
        if item.is_delete():
            delete(tree, item.key_or_group)
    own_keys = accept_own_keys(tree, [*defaults, *from_files], from_command, files.packages, notes)
    return Merged(tree, own_keys, stack(from_command), files, overrides, _saved_run_folders(given, plain), search)


def _resolve(request: Request, notes: list[str]) -> tuple[Tree, DictConfig | None, Tree]:
    """The config's values, Hydra's own settings if they were needed, and the values that the command gave."""
    merged = merge_layers(request, notes)
    tree, files, overrides = merged.tree, merged.files, merged.overrides
    own = None
    layer = tree.pop("hydra", None) or {}
    if not isinstance(layer, dict):
        raise refusal(f"hydra={show(layer)}", "hydra is a section.", "Set its keys, such as hydra.job.name.")
    layer |= {name: with_own_values(layer[name], tree) for name in ("job", "callbacks") if name in layer}
    others = [item for item in overrides if not is_hydra_choice(files, item)]
    for_hydra = [*request.hydra_overrides, *(str(item.input_line) for item in overrides if item not in others)]
    is_set = layer or any(text.lstrip("+~").startswith("hydra") for text in for_hydra)
    # Asking Hydra takes a tenth of a second, which a sweep would spend on each job.
    if "${hydra:" in str(tree) or (concerns_one_job(layer, for_hydra) if request.in_sweep else is_set):
        own = load_hydra_settings(files, layer, for_hydra, others, request.job_number)
        # With `hydra.mode=MULTIRUN`, the sweep composes each of its jobs anew.
        if is_set and (request.in_sweep or own.hydra.mode != RunMode.MULTIRUN):
            notes += notes_on_unused_settings(own)
            typed_keys = {key: value for key, value in merged.typed.items() if key in ("env_set", "chdir")}
            tree = merge(merge(tree, as_layer(own, request.in_sweep or bool(tree.get("run_dir")))), typed_keys)
        tree = with_output_dir(own, tree, request.in_sweep or own.hydra.mode == RunMode.MULTIRUN)
    if merged.search and not (request.in_sweep or (own and own.hydra.mode == RunMode.MULTIRUN)):
        _refuse_search(request, merged.search, overrides)
    if request.job_folder and isinstance(tree.get("upload_to"), str):
        tree["upload_to"] = join_url(tree["upload_to"], escape(request.job_folder))
    tree = restore_typed_secrets(tree, merged.saved_runs)
    resolved = without_bases(interpolate(tree, merged.own_keys))
    if request.script_args:
        # What follows `--` belongs to the script, and has no interpolations.
        tree["script_args"], resolved["script_args"] = [], list(request.script_args)
    tree = mark_environment(
        tree, mark_secrets(without_own_references(tree, merged.own_keys), resolved, merged.own_keys)
    )
    notes += notes_on_typed_secrets(tree)
    refuse_urls(tree)
    return tree, own, merged.typed


def _refuse_search(request: Request, search: DeterminedSearch, overrides: list[Override]) -> None:
    """For a single run. The fix is the same command as a sweep."""
    if added := search.overrides(overrides):
        is_named = any(item.key_or_group == "determined" for item in overrides)
        file = [] if is_named else [path_override("determined", search.path)]
        command = shlex.join(["python", "-m", "launcher", "-m", *_as_words(request), *file, *added])
        raise refusal(f"determined={search.path}", "The file describes a search. Run it as a sweep.", f"Run: {command}")


def _as_words(request: Request) -> list[str]:
    """The flags and overrides that give this request on the command line."""
    words = [word for folder in request.config_dirs for word in ("--config-dir", str(folder))]
    return [
        *words,
        *(["--config-name", request.config_name] if request.config_name else []),
        *map(hide_override, request.overrides),
    ]


def _own_file(path: Path) -> Layer:
    tree = read_yaml(path)
    # A run's saved config has every key, and its run_dir is dropped. In a file that the user wrote, run_dir is kept.
    is_saved = {"run_dir", "script_args", "grace_seconds"} <= tree.keys()
    return Layer(without_derived_values(upgrade_config(tree)) if is_saved else tree)


def _saved_run_folders(given: Tree, files: list[Path]) -> list[Path]:
    """The run folders that a saved config may have come from. A checkpoint is two levels below its run folder."""
    resumed = [Path(str(given["resume"])).expanduser()] if given.get("resume") not in (None, "auto") else []
    folders = [folder.absolute() for folder in [*resumed, *(path.parent for path in files)]]
    return [folder.parents[1] if folder.parent.name == "checkpoints" else folder for folder in folders]


@refusing_os_errors()
def _resumed_config(given: Tree, cluster: Cluster) -> list[Layer]:
    """With `resume=PATH`, the run's own config, so that only what is to change needs to be typed."""
    if given.get("resume") in (None, "auto"):
        return []
    path = Path(str(given["resume"])).expanduser() / "config.yaml"
    saved = read_stored_config(given) or (read_yaml(path) if path.is_file() else None)
    if saved is None:
        return []
    placement = ("nodes", "rendezvous", "init_from", *(["slots"] if cluster.slots else []))
    saved = without_derived_values(upgrade_config(saved))
    saved["micro_batch_size"] = fitted_micro_batch_size(saved, given.get("global_batch_size"))
    return [Layer({key: value for key, value in saved.items() if key not in placement})]

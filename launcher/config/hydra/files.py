"""Finding config files and groups through Hydra. All use of Hydra's internals is here."""

import copy
import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar, cast

from hydra import version
from hydra._internal.callbacks import Callbacks as HydraCallbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import IConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.default_element import ResultDefault
from hydra.core.utils import JobRuntime, setup_globals
from hydra.plugins.config_source import ConfigResult
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.config.text import read_config_text
from launcher.config.yaml_file import read_yaml
from launcher.errors import refusal

BUILT_IN = Path(str(import_module("launcher.conf").__file__)).parent
GROUPS = ("recipe", "optimizer", "scheduler", "amp", "logger", "prune")
_SUFFIXES = (".yaml", ".yml", ".json")
_ROOT = "_amp_launcher_root_"
# The built-in config.yaml is loaded under this name, which leaves `config` to the user.
_BASE = "_amp_launcher_base_"
# Hydra would merge a list of loggers into one. So the list becomes the name of an option, which needs no file.
_LOGGER_LIST = re.compile(r"logger/\[(.*)\]")
_HYDRA_OPTION = r"hydra/(?!launcher/|sweeper/)\w+/(?!default$)"
# Not the user's hydra/NAME.yaml, which has settings as a `hydra` section does.
_HYDRAS_OWN = r"hydra/(config$|.*/)"
# The configs of `_as_first_entry`, by name. Hydra composes with a copy of its ConfigStore, which would not get them.
_CHOICES: dict[str, list[Any]] = {}
_answers: ContextVar[dict[str, Any] | None] = ContextVar("answers", default=None)

Method = TypeVar("Method", bound=Callable[..., Any])


@contextmanager
def reading_files_once() -> Iterator[None]:
    """Inside, Hydra is asked each question only once. That is for the jobs of a sweep, which mostly ask the same."""
    token = _answers.set({})
    try:
        yield
    finally:
        _answers.reset(token)


def _remembered(method: Method) -> Method:
    @wraps(method)
    def call(files: "ConfigFiles", *arguments: Any) -> Any:
        if (answers := _answers.get()) is None:
            return method(files, *arguments)
        key = repr((method.__name__, files.folders, files.names, arguments))
        if key not in answers:
            before, files.packages = files.packages, set()
            try:
                answers[key] = method(files, *arguments), files.packages
            finally:
                files.packages = files.packages | before
        files.packages = files.packages | answers[key][1]
        return copy.deepcopy(answers[key][0])

    return cast(Method, call)


class TextSource(FileConfigSource):
    """A folder of configs that may have a BOM or be UTF-16, and that need not list the built-in defaults."""

    @staticmethod
    def scheme() -> str:
        return "text"

    def is_config(self, config_path: str) -> bool:
        return bool(config_path in _CHOICES or _LOGGER_LIST.fullmatch(config_path)) or self._file(config_path).is_file()

    def load_config(self, config_path: str) -> ConfigResult:
        if config_path in _CHOICES:
            choices = OmegaConf.create({"defaults": _CHOICES[config_path]})
            return ConfigResult(self.provider, self.full_path(), choices, {"package": "_global_"})
        if listed := _LOGGER_LIST.fullmatch(config_path):
            choice = OmegaConf.create({"logger": [name for name in listed[1].split(",") if name]})
            return ConfigResult(self.provider, self.full_path(), choice, {"package": "_global_"})
        path = self._file(config_path)
        tree = read_yaml(path)
        header = self._get_header_dict(read_config_text(path).lstrip().removeprefix("---"))
        if isinstance(tree.get("defaults"), list) and config_path != _BASE:
            is_global = (header["package"] or ("_group_" if "/" in config_path else "_global_")) == "_global_"
            tree["defaults"] = self._with_overrides(tree["defaults"], path, is_global)
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(tree), header)

    def _file(self, config_path: str) -> Path:
        if config_path == _BASE and Path(self.path) == BUILT_IN:
            return BUILT_IN / "config.yaml"
        return Path(self.path, config_path if config_path.lower().endswith(_SUFFIXES) else f"{config_path}.yaml")

    def _with_overrides(self, defaults: list[Any], path: Path, is_global: bool) -> list[Any]:
        """A defaults list with its choices in built-in groups as overrides, since the built-in config has those."""
        entries: list[Any] = []
        choices: list[Any] = []
        overrides: list[Any] = []
        in_group, own_root = path.parent != Path(self.path), self._file("config")
        for entry in defaults:
            key = str(next(iter(entry))) if isinstance(entry, dict) and len(entry) == 1 else ""
            written = key.removeprefix("override ")
            name = written.lstrip("/")
            # In model/net.yaml, `optimizer: adam` fills `model.optimizer`, from model/optimizer/.
            is_nested = not is_global or (in_group and written == name and (path.parent / name).is_dir())
            if (name in GROUPS and not is_nested) or name in ("hydra/launcher", "hydra/sweeper"):
                is_list = name == "logger" and isinstance(entry[key], list)
                choice = f"[{','.join(map(str, entry[key]))}]" if is_list else entry[key]
                (choices if key == written else overrides).append({f"override /{name}": choice})
            elif key != written:
                overrides.append(entry)
            elif entry not in ("/config", *([] if in_group else ["config"])) or (
                own_root.is_file() and own_root != path
            ):
                entries.append(entry)
        return [*_as_first_entry(choices), *entries, *overrides, *([] if "_self_" in entries else ["_self_"])]


def _as_first_entry(overrides: list[Any]) -> list[str]:
    """The overrides in a config of their own. In the file itself, they would win over those of its `experiment`."""
    if not overrides:
        return []
    name = f"{_ROOT}{hashlib.sha1(repr(overrides).encode()).hexdigest()}"
    _CHOICES[name] = overrides
    return [f"/{name}"]


class ConfigFiles(ConfigLoaderImpl):
    """A Hydra config loader for the built-in groups and the user's folders. It does not use `GlobalHydra`."""

    def __init__(self, folders: Sequence[Path], names: Sequence[str]) -> None:
        if not version.base_at_least("1.2"):
            version.setbase("1.3")
        setup_globals()
        SourcesRegistry.instance().register(TextSource)
        search_path = create_config_search_path(f"text://{BUILT_IN}")
        for folder in folders:
            if not folder.is_dir():
                raise refusal(f"--config-dir {folder}", "There is no such folder.", "Check the path.")
            # The user's optimizer/adam.yaml is used in place of the built-in one.
            search_path.prepend("user", f"text://{folder.absolute()}", SearchPathQuery(provider="main"))
        super().__init__(search_path)
        self.folders, self.names = list(folders), list(names)
        self.packages: set[str] = set()  # the top-level keys that defaults lists have filled, as `layers` finds them

    @_remembered
    def options(self, group: str) -> list[str]:
        return self.get_group_options(group) if self.repository.group_exists(group) else []

    @_remembered
    def layers(self, choices: Sequence[str]) -> list[tuple[str, dict[str, Any]]]:
        """Each file that Hydra would merge, in its order, with its values under their package."""
        if not (choices or self.names):
            # The built-in config alone adds no layers. Asking Hydra would take a tenth of a second.
            return []
        defaults = self.compute_defaults_list(self._root(), list(choices), RunMode.RUN).defaults
        files = [(str(item.config_path), item.package) for item in defaults]
        used = [(path, package) for path, package in files if not re.match(f"{_HYDRAS_OWN}|{_ROOT}", path)]
        found = [(path, self._load(path, package)) for path, package in used]
        self.packages |= {
            (package or path).replace("/", ".").split(".")[0] for path, package in used if package or "/" in path
        }
        # An option for Hydra itself is read by `hydra_node`. Its empty layer shows that there is one.
        return found + [(path, {"hydra": {"job": {}}}) for path, _ in files if re.match(_HYDRA_OPTION, path)]

    @_remembered
    def option(self, group: str, name: str) -> list[dict[str, Any]]:
        """The layers of one option of a built-in group."""
        loaded = self.repository.load_config(f"{group}/{name}")
        assert loaded is not None
        if loaded.defaults_list:
            return [
                tree for path, tree in ConfigFiles.layers(self, [f"{group}={name}"]) if path.startswith(f"{group}/")
            ]
        package = loaded.header["package"] or group
        return [self._load(f"{group}/{name}", "" if package == "_global_" else package)]

    def hydra_node(self, overrides: Sequence[str], mode: RunMode, more: dict[str, Any] | None = None) -> DictConfig:
        """Hydra's own settings, after the files, `more` settings and the overrides are applied."""
        JobRuntime().set("name", "launcher")
        try:
            composed = self.load_configuration(self._root(more), list(overrides), mode, from_shell=False)
        except KeyError as error:
            if isinstance(error, OmegaConfBaseException):
                raise
            why = f"It names the environment variable {error.args[0]}, which is not set."
            raise refusal("hydra.job.env_copy", why, f"Run: export {error.args[0]}=VALUE") from None
        return OmegaConf.masked_copy(composed, "hydra")

    def hydra_context(self, config: DictConfig) -> HydraContext:
        """What Hydra's sweepers and launchers need: this loader, and the callbacks that `config` names."""
        return HydraContext(self, HydraCallbacks(config))

    def _load_single_config(self, default: ResultDefault, repo: IConfigRepository) -> ConfigResult:
        """If Hydra's Optuna plugin is installed, Hydra would take its configs as the schemas of our files, and fail."""
        if str(default.config_path).startswith("hydra/sweeper/") and (
            loaded := repo.load_config(str(default.config_path))
        ):
            return self._embed_result_config(loaded, default.package)
        return super()._load_single_config(default, repo)

    def _root(self, hydra: dict[str, Any] | None = None) -> str:
        root = {"defaults": [_BASE, *self.names, "_self_"]} | ({"hydra": hydra} if hydra else {})
        ConfigStore.instance().store(_ROOT, root)
        return _ROOT

    def _load(self, path: str, package: str | None) -> dict[str, Any]:
        loaded = self.repository.load_config(path)
        assert loaded is not None
        tree: Any = OmegaConf.to_container(loaded.config)
        for name in reversed(package.split(".")) if package else ():
            tree = {name: tree}
        return tree


@cache
def default_hydra_node() -> DictConfig:
    """Hydra's own settings when nothing changes them."""
    return ConfigFiles([], []).hydra_node([], RunMode.RUN)

"""Finding config files and groups through Hydra. All use of Hydra's internals is here."""

import re
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.callbacks import Callbacks as HydraCallbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobRuntime, setup_globals
from hydra.plugins.config_source import ConfigResult
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.config.text import read_config_text
from launcher.config.yaml_file import read_yaml
from launcher.errors import refusal

BUILT_IN = Path(str(import_module("launcher.conf").__file__)).parent
GROUPS = ("recipe", "optimizer", "scheduler", "amp", "logger")
_SUFFIXES = (".yaml", ".yml", ".json")
_ROOT = "_amp_launcher_root_"
# Hydra would merge a list of loggers into one. So the list becomes the name of an option, which needs no file.
_LOGGER_LIST = re.compile(r"logger/\[(.*)\]")
_HYDRA_OPTION = r"hydra/(?!launcher/|sweeper/)\w+/(?!default$)"


class TextSource(FileConfigSource):
    """A folder of configs that may have a BOM or be UTF-16, and that need not list the built-in defaults."""

    @staticmethod
    def scheme() -> str:
        return "text"

    def is_config(self, config_path: str) -> bool:
        return bool(_LOGGER_LIST.fullmatch(config_path)) or self._file(config_path).is_file()

    def load_config(self, config_path: str) -> ConfigResult:
        if listed := _LOGGER_LIST.fullmatch(config_path):
            choice = OmegaConf.create({"logger": [name for name in listed[1].split(",") if name]})
            return ConfigResult(self.provider, self.full_path(), choice, {"package": "_global_"})
        path = self._file(config_path)
        tree = read_yaml(path)
        if isinstance(tree.get("defaults"), list) and path != BUILT_IN / "config.yaml":
            tree["defaults"] = _as_overrides(tree["defaults"], group=Path(config_path).parent.name)
        header = self._get_header_dict(read_config_text(path).lstrip().removeprefix("---"))
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(tree), header)

    def _file(self, config_path: str) -> Path:
        return Path(self.path, config_path if config_path.lower().endswith(_SUFFIXES) else f"{config_path}.yaml")


def _as_overrides(defaults: list[Any], group: str) -> list[Any]:
    """A defaults list with its choices in built-in groups as overrides, since the built-in config is always loaded."""
    entries, overrides = [], []
    for entry in defaults:
        key = next(iter(entry)) if isinstance(entry, dict) and len(entry) == 1 else ""
        name = key.removeprefix("override ").lstrip("/")
        if name == "logger" and isinstance(entry[key], list):
            overrides.append({"override /logger": f"[{','.join(map(str, entry[key]))}]"})
        elif name in GROUPS or name in ("hydra/launcher", "hydra/sweeper"):
            overrides.append({f"override /{name}": entry[key]})
        elif key.startswith("override "):
            overrides.append(entry)
        elif entry != "/config" and (group or entry != "config"):
            entries.append(entry)
    return [*entries, *overrides, *([] if "_self_" in entries else ["_self_"])]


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
            # Hydra requires its schema source to be the last one.
            search_path.prepend("user", f"text://{folder.absolute()}", SearchPathQuery(provider="schema"))
        super().__init__(search_path)
        self.names = list(names)

    def options(self, group: str) -> list[str]:
        return self.get_group_options(group) if self.repository.group_exists(group) else []

    def layers(self, choices: Sequence[str]) -> list[tuple[str, dict[str, Any]]]:
        """Each file that Hydra would merge, in its order, with its values under their package."""
        if not (choices or self.names):
            # The built-in config alone adds no layers. Asking Hydra would take a tenth of a second.
            return []
        defaults = self.compute_defaults_list(self._root(), list(choices), RunMode.RUN).defaults
        files = [(str(item.config_path), item.package) for item in defaults]
        found = [(path, self._load(path, package)) for path, package in files if not path.startswith(("hydra/", _ROOT))]
        # An option for Hydra itself is read by `hydra_node`. Its empty layer shows that there is one.
        return found + [(path, {"hydra": {"job": {}}}) for path, _ in files if re.match(_HYDRA_OPTION, path)]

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

    def _root(self, hydra: dict[str, Any] | None = None) -> str:
        root = {"defaults": ["config", *self.names, "_self_"]} | ({"hydra": hydra} if hydra else {})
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

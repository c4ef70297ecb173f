"""The messages between a launcher and its agent. The agent's last message is an `ExitStatus`."""

from dataclasses import dataclass

from launcher.config.schema import Config
from launcher.reporting.terminal import Hardware


@dataclass(frozen=True)
class Note:
    """To the launcher: a line to print."""

    text: str
    is_warning: bool = False  # a sweep shows these too


@dataclass(frozen=True)
class ConfigDecided:
    """To the launcher: the config with its device, slots, dtype and run folder decided."""

    config: Config
    hardware: Hardware


@dataclass(frozen=True)
class WorkersStarting:
    """To the launcher: the ranks that this node is about to start. The launcher answers `WatchingLogs`."""

    ranks: list[int]
    world_size: int  # the slots of all nodes


@dataclass(frozen=True)
class Restarting:
    """To the launcher: the workers will start again. A change of nodes does not count against `max_restarts`."""

    reason: str
    restarts: int
    is_counted: bool


@dataclass(frozen=True)
class WatchingLogs:
    """To the agent: the launcher will print all that the workers add to their logs from now on."""


@dataclass(frozen=True)
class Stop:
    """To the agent: the launcher got this stop signal."""

    signal: int

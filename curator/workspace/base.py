"""Opening a workspace, and the forms in which its methods take paths and names."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self, TypeAlias

from curator.config import DEFAULT_PRESET, Config, read_preset
from curator.context import Context

Location: TypeAlias = str | os.PathLike[str]
Names: TypeAlias = str | Sequence[str]


def to_path(location: Location | None) -> Path | None:
    return None if location is None else Path(location).expanduser()


def to_location(location: Location) -> str:
    return os.path.expanduser(location)


def to_list(names: Location | Sequence[Location]) -> list[str]:
    return [os.fspath(name) for name in ([names] if isinstance(names, str | os.PathLike) else names)]


def check_keywords(keywords: Iterable[str], expected: Iterable[str]) -> None:
    if unexpected := set(keywords).difference(expected):
        raise TypeError(f"Unexpected keyword arguments: {', '.join(sorted(unexpected))}.")


class WorkspaceBase:
    def __init__(self, path: Location = ".") -> None:
        """Open a workspace, upgrading it if an earlier release stored it.

        Args:
            path: Its directory, or any directory below that.
        """
        self._context = Context.find(Path(path))

    @classmethod
    def init(cls, path: Location = ".", preset: str = DEFAULT_PRESET, **settings: dict[str, Any]) -> Self:
        """Create a workspace.

        Args:
            path: Its directory, which is created if necessary.
            preset: The name of a file in `configs/`.
            settings: Changes to the preset, by section: `selection={"votes": 3}`.

        Returns:
            The new workspace.
        """
        return cls(Context.create(Path(path), read_preset(preset).with_overrides(**settings)).root)

    @property
    def root(self) -> Path:
        """The workspace's directory."""
        return self._context.root

    @property
    def config(self) -> Config:
        """The effective settings."""
        return self._context.config

    def using(self, **settings: dict[str, Any]) -> Self:
        """Change some settings in memory, leaving `curator.toml` as it is.

        Args:
            settings: The changes, by section: `compute={"device": "cpu"}`. None leaves a setting alone.

        Returns:
            The same workspace under those settings.
        """
        workspace = object.__new__(type(self))
        workspace._context = self._context.with_settings(**settings)
        return workspace

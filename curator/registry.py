"""Plug-in registries. A component is built in, registered at run time, or declared by an entry point."""

import pkgutil
from importlib.metadata import entry_points
from typing import Generic, TypeVar

from curator.errors import CuratorError

T = TypeVar("T")


class Registry(Generic[T]):
    """Built-ins are listed as `module:attribute`, as entry points are, and are imported on first use."""

    def __init__(self, noun: str, group: str, built_in: dict[str, str]) -> None:
        self.noun, self.group = noun, group
        self._parts: dict[str, T | str] = dict(built_in)

    def register(self, name: str, component: T) -> None:
        self._parts[name] = component

    def names(self) -> list[str]:
        for entry in entry_points(group=self.group):
            self._parts.setdefault(entry.name, entry.value)
        return list(self._parts)

    def __getitem__(self, name: str) -> T:
        if name not in self._parts and name not in self.names():
            raise CuratorError(f"There is no {self.noun} '{name}'. Choose from: {', '.join(self.names())}.")
        component = self._parts[name]
        return pkgutil.resolve_name(component) if isinstance(component, str) else component

"""Engines map a function over batches, locally or on a Ray cluster, and yield the results in order."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

from curator.config import ComputeConfig
from curator.registry import Registry

Batch = TypeVar("Batch")
Result = TypeVar("Result")


class Engine(Protocol):
    def map(self, function: Callable[[Any, Batch], Result], model: Any, batches: Iterable[Batch]) -> Iterator[Result]:
        """Yield `function(model, batch)` for each batch. The function must be idempotent."""


ENGINES: Registry[Callable[[ComputeConfig], Engine]] = Registry(
    "engine",
    "curator.engines",
    {"local": "curator.inference.engines.local:LocalEngine", "ray": "curator.inference.engines.ray_cluster:RayEngine"},
)

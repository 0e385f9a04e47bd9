"""The Ray engine. Workers only read audio and return results; this process alone writes the workspace."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from curator.config import ComputeConfig
from curator.errors import CuratorError
from curator.extras import require_extra
from curator.inference.engines import Batch, Result
from curator.parallel.pipeline import PENDING_BATCHES_PER_WORKER, map_pipelined

with require_extra("ray", "The Ray engine"):
    import ray

_MAX_RETRIES = 5  # of a task whose worker died; a heuristic
_WORKERS_PER_GPU = 4  # so that some decode audio while others compute; a heuristic


def _create_loader(model: Any) -> Callable[[Path, str], Any]:
    """Return a picklable function that rebuilds `model` on a worker, given a temporary directory and a device."""
    if not hasattr(model, "state_dict"):
        return lambda _directory, _device: model
    from curator.inference.engines.serialized_models import SerializedModel  # imports torch, which ONNX does not need

    return SerializedModel.from_model(model).load_model


# On a worker: the current job's model by reference id, and the cleanup of its temporary directory.
_loaded_models: dict[str, Any] = {}
_cleanup_stack = ExitStack()


def _run_task(function: Callable[[Any, Batch], Result], references: list[Any], device: str, batch: Batch) -> Result:
    key = references[0].hex()
    if key not in _loaded_models:
        _loaded_models.clear()
        _cleanup_stack.close()
        directory = _cleanup_stack.enter_context(tempfile.TemporaryDirectory(prefix="curator-"))
        sys.path.insert(0, directory)
        _cleanup_stack.callback(sys.path.remove, directory)
        _loaded_models[key] = ray.get(references[0])(Path(directory), device)
    return function(_loaded_models[key], batch)


class RayEngine:
    def __init__(self, settings: ComputeConfig) -> None:
        if not ray.is_initialized():
            os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
            try:
                ray.init(address=settings.ray_address, logging_level="ERROR", log_to_driver=False)
            except (ConnectionError, ValueError) as error:
                raise CuratorError(
                    f"No Ray cluster at compute.ray_address='{settings.ray_address}'. Start one, or change the address."
                ) from error
        use_gpus = settings.device != "cpu" and ray.cluster_resources().get("GPU", 0) > 0
        self.device = "cuda" if use_gpus else "cpu"
        # Without max_calls=0, Ray ends a GPU worker after each task, and the next one loads the model again.
        options = {"num_gpus": use_gpus / _WORKERS_PER_GPU, "max_calls": 0, "max_retries": _MAX_RETRIES}
        self._task = ray.remote(num_cpus=1, **options)(_run_task)

    def map(self, function: Callable[[Any, Batch], Result], model: Any, batches: Iterable[Batch]) -> Iterator[Result]:
        # Inside a list, the reference reaches the task unresolved, so each worker deserialises the model only once.
        submit = partial(self._task.remote, function, [ray.put(_create_loader(model))], self.device)
        depth = PENDING_BATCHES_PER_WORKER * max(1, int(ray.cluster_resources().get("CPU", 1)))
        try:
            yield from map_pipelined(submit, ray.get, batches, depth)
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise CuratorError(f"A Ray task failed: {cause} Finished work is kept; run the command again.") from error

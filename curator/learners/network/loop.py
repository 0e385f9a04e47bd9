"""The training loop. Each epoch is seeded and checkpointed, so a resumed run equals an uninterrupted one."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from curator.errors import CuratorError
from curator.files import write_atomically
from curator.learners.network.batches import Batch, EpochSampler
from curator.learners.network.losses import Objective, compute_drift_loss
from curator.models.base import Countermeasure
from curator.models.hardware import use_deterministic_kernels, use_mixed_precision
from curator.parallel.pipeline import map_pipelined
from curator.progress import create_progress_bar, log_info

# The fraction of fine-tuning's weight change that is kept; a heuristic. Interpolating towards the original weights
# restores accuracy on the original data, at little cost on new data (Wortsman et al., 2022).
_WEIGHT_INTERPOLATION = 0.85
_GPU_LOADER_THREADS = 8  # a heuristic; on a CPU there is one, since more would compete with the network for cores


@dataclass(frozen=True)
class TrainingPlan:
    sampler: EpochSampler
    epochs: int
    learning_rate: Callable[[float], float]
    """A function of the fractional number of completed epochs."""
    seed: int
    weight_decay: float = 0.0
    energy_weight: float = 0.0
    dev_sampler: EpochSampler | None = None
    """If given, the weights with the lowest dev loss are kept."""
    early_stopping_epochs: int = 0
    origin: Countermeasure | None = None
    """For fine-tuning: the root ancestor, whose behaviour on the base set is to be preserved."""
    replay_count: int = 0
    """The number of leading rows in each batch on which drift from `origin` is penalised."""
    clips_per_pass: int | None = None
    """If given, a larger batch is split for gradient accumulation, which bounds memory."""


def fit_network(model: Countermeasure, plan: TrainingPlan, device: torch.device, checkpoint: Path) -> None:
    """Train the parameters of `model` that require gradients, in place, resuming from `checkpoint` if it exists."""
    model.to(device)
    if plan.origin:  # undo the previous round's interpolation, which would otherwise compound
        _scale_weight_change(model, plan.origin.to(device), 1 / _WEIGHT_INTERPOLATION)
    objective = Objective(model.margin, plan.energy_weight).to(device)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.Adam(parameters, weight_decay=plan.weight_decay, fused=True)
    components: dict[str, Any] = {"model": model, "objective": objective, "optimiser": optimiser}
    run: dict[str, Any] = {"done": 0, "best_loss": math.inf, "best_epoch": 0, "best": None}
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location=device, weights_only=True)
        for name, component in components.items():
            component.load_state_dict(saved[name])
        run = saved["run"]
        log_info(f"Resuming training after epoch {run['done']}.")
    with (
        create_progress_bar("Training", plan.epochs, "epoch") as progress,
        torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
        use_deterministic_kernels(device),
    ):
        progress.update(run["done"])
        for epoch in range(run["done"], plan.epochs):
            if plan.dev_sampler and epoch - run["best_epoch"] >= plan.early_stopping_epochs:
                break
            _train_epoch(model, objective, optimiser, plan, epoch, device)
            run["done"] = epoch + 1
            if (loss := _compute_dev_loss(model, objective, plan, device)) < run["best_loss"]:
                weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
                run |= {"best_loss": loss, "best_epoch": run["done"], "best": weights}
            with write_atomically(checkpoint) as temporary_path, temporary_path.open("wb") as file:
                torch.save({name: value.state_dict() for name, value in components.items()} | {"run": run}, file)
            progress.update()
    if run["best"]:
        model.load_state_dict(run["best"])
    model.eval().requires_grad_(False).zero_grad()
    if plan.origin:
        _scale_weight_change(model, plan.origin, _WEIGHT_INTERPOLATION)


def _train_epoch(
    model: Countermeasure,
    objective: Objective,
    optimiser: torch.optim.Optimizer,
    plan: TrainingPlan,
    epoch: int,
    device: torch.device,
) -> None:
    rng = np.random.default_rng([plan.seed, epoch])
    torch.manual_seed(int(rng.integers(2**63)))
    model.train()
    objective.train()
    model.training_progress = epoch / plan.epochs
    loaders = list(plan.sampler(rng))
    for step, batch in enumerate(_prefetch_batches(loaders, device)):
        optimiser.param_groups[0]["lr"] = plan.learning_rate(epoch + (step + 0.5) / len(loaders))
        optimiser.zero_grad()
        _accumulate_gradients(model, objective, batch, plan)
        if plan.origin:  # confident errors on new audio cause very large gradients in the first steps
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()


def _prefetch_batches(loaders: list[Callable[[], Batch]], device: torch.device) -> Iterator[Batch]:
    thread_count = 1 if device.type == "cpu" else _GPU_LOADER_THREADS
    with ThreadPoolExecutor(thread_count) as executor:
        for batch in map_pipelined(executor.submit, Future.result, loaders, thread_count + 1):
            yield Batch(*(tensor.to(device) for tensor in batch))


def _accumulate_gradients(model: Countermeasure, objective: Objective, batch: Batch, plan: TrainingPlan) -> None:
    """Backpropagate `batch` in strided passes, which keep the sources' proportions and the replayed rows first."""
    pass_count = math.ceil(len(batch.waves) / plan.clips_per_pass) if plan.clips_per_pass else 1
    for offset in range(pass_count):
        micro_batch = Batch(*(tensor[offset::pass_count] for tensor in batch))
        loss = _compute_loss(model, objective, micro_batch, plan, len(range(offset, plan.replay_count, pass_count)))
        if not loss.isfinite():
            raise CuratorError(f"Training diverged: loss={loss.item()}. Lower the learning rate in curator.toml.")
        (loss / pass_count).backward()


def _compute_loss(
    model: Countermeasure, objective: Objective, batch: Batch, plan: TrainingPlan, replay_count: int
) -> Tensor:
    with use_mixed_precision(batch.waves.device, enabled=model.supports_bfloat16):
        outputs = model(batch.waves)
        with torch.no_grad():
            origin_outputs = plan.origin(batch.waves[:replay_count]) if plan.origin and replay_count else None
    loss = objective(outputs, batch.targets, batch.weights)
    return loss + compute_drift_loss(outputs, origin_outputs) if origin_outputs else loss


@torch.no_grad()
def _compute_dev_loss(model: Countermeasure, objective: Objective, plan: TrainingPlan, device: torch.device) -> float:
    """Return infinity without dev data. Evaluation mode keeps dev data out of the normalisation statistics."""
    if not plan.dev_sampler:
        return math.inf
    model.eval()
    objective.eval()
    batches = _prefetch_batches(list(plan.dev_sampler(np.random.default_rng(0))), device)
    return float(np.mean([float(_compute_loss(model, objective, batch, plan, 0)) for batch in batches]))


def _scale_weight_change(model: Countermeasure, origin: Countermeasure, factor: float) -> None:
    original = origin.state_dict()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and not tensor.equal(original[name]):  # a constant mask may contain infinities
            tensor.copy_(original[name].lerp(tensor, factor))

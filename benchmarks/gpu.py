"""Scoring, encoding and heatmaps on a GPU, beside plain PyTorch: python -m benchmarks.gpu

The reference decodes FLAC files of 1 to 6 s in a `DataLoader` with one worker for each core, and pads each full batch
to its longest clip. It does not mask that padding, draws heatmaps in its main process, and stores nothing. Except in
LCNN scoring and beside `transformers`, it calls the `forward` of curator's own modules.

Both sides use float32 without TF32, and bfloat16 for gradients. Times are wall time from files to results, with worker
start-up and without imports.
"""

import argparse
import shutil
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
import torch
import transformers
from torch import Tensor
from torch.nn.utils import rnn
from torch.utils.data import DataLoader

from benchmarks.data import CHECKPOINT, create_empty_workspace, print_table
from benchmarks.speed import activate_probe, load_baseline, make_clips
from benchmarks.timing import measure_seconds
from curator import Workspace, load_model, read_audio
from curator.annotation.blind_heatmap import draw_blind_heatmap
from curator.annotation.clips import Clip
from curator.annotation.heatmaps import HeatmapStore
from curator.config import ExplainConfig
from curator.explain.evidence import compute_class_attribution
from curator.explain.heatmap import draw_heatmap
from curator.explain.values import Explanation, explain_wave
from curator.inference.outputs import TrialKeys, compute_missing_outputs
from curator.inference.stored_models import load_stored_model
from curator.models.base import Countermeasure, compute_score, pool_statistics
from curator.models.hardware import select_device, use_mixed_precision
from curator.parallel.resources import get_core_count
from curator.types import SAMPLE_RATE

BATCH_SIZE = 128  # waveforms in one pass of the reference
COMPARED_CLIP_COUNT = 100
FFT_SIZE, HOP = 512, 160
SET_NAME = "timed"
Job = Callable[[], object]


def read_padded_batch(paths: list[Path]) -> tuple[Tensor, list[int]]:
    waves = [torch.from_numpy(soundfile.read(path, dtype="float32")[0]) for path in paths]
    return rnn.pad_sequence(waves, batch_first=True), list(map(len, waves))


def iter_batches(paths: list[Path], batch_size: int, device: torch.device) -> Iterator[tuple[Tensor, list[int]]]:
    options = {"num_workers": get_core_count(), "pin_memory": device.type == "cuda", "collate_fn": read_padded_batch}
    for waves, lengths in DataLoader(paths, batch_size, **options):
        yield waves.to(device, non_blocking=True), lengths


@torch.inference_mode()
def infer_plainly(forward: Callable[[Tensor], Tensor], paths: list[Path], device: torch.device) -> Tensor:
    return torch.cat([forward(waves) for waves, _ in iter_batches(paths, BATCH_SIZE, device)]).cpu()


def load_plain_lcnn(device: torch.device) -> Callable[[Tensor], Tensor]:
    with device:
        network = load_baseline().Countermeasure(CHECKPOINT).eval()

    def forward(waves: Tensor) -> Tensor:
        with device:
            return network(load_baseline().log_power(waves))

    return forward


def load_plain_whisper(name: str, layer_count: int, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Return the `transformers` encoder, which takes only 30 s. Its spectrogram is computed on `device`."""
    encoder = transformers.AutoModel.from_pretrained(name, encoder_layers=layer_count, decoder_layers=0).encoder
    filters = torch.from_numpy(transformers.WhisperFeatureExtractor().mel_filters).float().to(device)
    encoder, window = encoder.float().to(device), torch.hann_window(400, device=device)

    def forward(waves: Tensor) -> Tensor:
        waves = torch.nn.functional.pad(waves, (0, 30 * SAMPLE_RATE - waves.shape[1]))
        power = torch.stft(waves, 400, HOP, window=window, return_complex=True)[..., :-1].abs().square()
        bels = (filters.T @ power).clamp(min=1e-10).log10()
        return pool_statistics(encoder(bels.maximum(bels.amax((1, 2), keepdim=True) - 8) / 4 + 1).last_hidden_state)

    return forward


def explain_plainly(model: Countermeasure, paths: list[Path], device: torch.device) -> Iterator[Explanation]:
    """Yield integrated gradients by the midpoint rule, with all steps of several clips in one batch."""
    steps, window = ExplainConfig().steps, torch.hann_window(FFT_SIZE, device=device)
    positions = (torch.arange(steps, device=device)[:, None, None, None] + 0.5) / steps
    for waves, lengths in iter_batches(paths, BATCH_SIZE // steps, device):
        spectrum = torch.stft(waves, FFT_SIZE, HOP, window=window, return_complex=True)
        log_power = (spectrum.abs().square() + 1e-20).log()
        difference = log_power - log_power.mean((1, 2), keepdim=True)
        points = (log_power - positions * difference).requires_grad_()
        spectra = torch.polar((points / 2).exp(), spectrum.angle()).flatten(0, 1)
        path_waves = torch.istft(spectra, FFT_SIZE, HOP, window=window)
        with use_mixed_precision(device):
            scores = compute_score(model(path_waves)).unflatten(0, (steps, -1))
        values = torch.autograd.grad(scores.sum(), points)[0].mean(0) * difference
        arrays = (tensor.detach().float().cpu().numpy() for tensor in (waves, log_power.mT, values.mT, scores.T))
        for length, wave, clip_log_power, clip_values, path_scores in zip(lengths, *arrays, strict=True):
            frames, endpoint_scores = slice(length // HOP + 1), path_scores[[0, -1]].tolist()
            yield Explanation(
                wave[:length], clip_log_power[frames], clip_values[frames], HOP / SAMPLE_RATE, *endpoint_scores
            )


def draw_plainly(model: Countermeasure, paths: list[Path], device: torch.device) -> None:
    for explanation in explain_plainly(model, paths, device):
        attribution = compute_class_attribution(explanation)
        draw_heatmap(explanation, attribution)
        draw_blind_heatmap(explanation, attribution)


def create_jobs(
    workspace: Workspace, paths: list[Path], heatmap_count: int, device: torch.device
) -> dict[str, tuple[int, Job, Job]]:
    """Return each job's clip count, its reference, and curator's implementation."""
    context = workspace._context
    lcnn_name, probe_name = (model.name for model in workspace.models())
    lcnn, probe = (load_stored_model(context, name)[1] for name in (lcnn_name, probe_name))
    encoder = probe.extractors["encoder"]
    unpadded_encoder = encoder.make_exportable().to(device)
    with context.db.read() as tx:
        trials = context.catalog.find_by_column(tx, "location", map(str, paths))
    heatmap_trials = trials[:heatmap_count]
    heatmap_paths = [Path(trial.span.location) for trial in heatmap_trials]
    encode = partial(compute_missing_outputs, context, encoder, TrialKeys.from_trials(trials))
    inference_jobs = {
        "Scoring, LCNN": (load_plain_lcnn(device), lambda: workspace.score(SET_NAME, model=lcnn_name)),
        "Scoring, probe": (lambda waves: probe(waves)["logits"], lambda: workspace.score(SET_NAME, model=probe_name)),
        "Encoding, beside `transformers`": (load_plain_whisper(encoder.name, encoder.layers, device), encode),
        "Encoding, beside unpadded layers": (lambda waves: unpadded_encoder(waves)["transformer"], encode),
    }
    jobs = {
        name: (len(paths), partial(infer_plainly, forward, paths, device), job)
        for name, (forward, job) in inference_jobs.items()
    }
    for label, name, model in (("LCNN", lcnn_name, lcnn), ("probe", probe_name, probe)):
        explain_wave(model, read_audio(paths[0]), ExplainConfig())  # also enables the backward pass of cuDNN's LSTM
        clips = [Clip(trial, name) for trial in heatmap_trials]
        jobs[f"Heatmaps, {label}"] = (
            heatmap_count,
            partial(draw_plainly, model, heatmap_paths, device),
            lambda clips=clips: list(HeatmapStore(context).draw_missing(clips)),
        )
    return jobs


def measure_uncached_seconds(workspace: Workspace, job: Job) -> float:
    for path in (*(workspace.root / "cache").glob("*/*/"), workspace.root / "heatmaps"):
        shutil.rmtree(path, ignore_errors=True)
    return measure_seconds(job)


def compute_max_score_difference(workspace: Workspace, name: str, paths: list[Path]) -> float:
    """Compare the workspace's scores with those of one clip at a time on a CPU."""
    model = load_model(workspace._context.get_model_path(name))
    spoof, bonafide = model.infer(list(map(read_audio, paths)))["logits"].T
    scores = workspace.score(SET_NAME, model=name).table.set_index("filename")["cm-score"]
    return float(np.abs(scores[[path.stem for path in paths]] - (bonafide - spoof)).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--clips", type=int, default=10_000)
    parser.add_argument("--heatmaps", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=3, help="The median is reported.")
    arguments = parser.parse_args()
    device, paths = select_device(arguments.device), make_clips(arguments.clips)
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"{device_name}, {get_core_count()} cores, torch {torch.__version__}\n")
    workspace = create_empty_workspace("gpu").using(compute={"device": arguments.device})
    activate_probe(workspace)
    workspace.add(paths[0].parents[1], "test", name=SET_NAME)  # a pool would split some clips
    rows = []
    for name, (clip_count, *jobs) in create_jobs(workspace, paths, arguments.heatmaps, device).items():
        seconds = [[measure_uncached_seconds(workspace, job) for job in jobs] for _ in range(arguments.repeats)]
        print(f"{name}, seconds of each run:", np.round(seconds, 2).T.tolist(), flush=True)
        reference, curator = (clip_count / statistics.median(column) for column in zip(*seconds, strict=True))
        rows.append([name, f"{reference:,.0f}", f"{curator:,.0f}", f"{curator / reference:.1f}"])
    print_table(["Job", "Reference, clips/s", "curator, clips/s", "Ratio"], rows)
    for model in workspace.models():
        difference = compute_max_score_difference(workspace, model.name, paths[:COMPARED_CLIP_COUNT])
        print(f"Largest difference from the CPU's scores, {model.kind}: {difference:.5f}")


if __name__ == "__main__":
    main()

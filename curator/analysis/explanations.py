"""`explain`: SHAP figures and arrays for named clips, and a summary of a whole set."""

import io
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from curator import explain as explainers
from curator.annotation.heatmaps import create_heatmap_engine
from curator.audio.trials import read_trial
from curator.config import ExplainConfig
from curator.context import Context
from curator.errors import CuratorError
from curator.explain import evidence
from curator.explain.heatmap import draw_heatmap
from curator.explain.values import Explanation, explain_wave
from curator.explain.view import compute_background, create_view
from curator.files import write_file
from curator.inference import stored_models
from curator.labels.splits import sample_trials
from curator.manifests.protocols import escape_protocol_field
from curator.manifests.tables import check_output_directory
from curator.models.base import Countermeasure
from curator.progress import create_progress_bar
from curator.store import catalog
from curator.store.database import iter_chunks
from curator.trials.audio_files import filter_available_trials, lock_derived_files
from curator.trials.references import to_file_stem
from curator.trials.resolver import resolve_trials_or_file
from curator.types import Trial

_CLIPS_PER_BATCH = 32  # Resource limit on the explanations in memory, per model.


@dataclass(frozen=True)
class TrialExplanation:
    trial: str
    model: str
    score: float
    background_score: float
    sum_error: float
    """The relative difference between the sum of the SHAP values and `score - background_score`."""
    speech_share: float
    """The fraction of the attribution that lies in speech."""
    bands: list[float] | None
    """Shapley values of eight 1 kHz sub-bands."""
    figure: Path
    arrays: Path
    top_figure: Path | None = None
    comparison: Path | None = None


@dataclass(frozen=True)
class GroupAttribution:
    clips: int
    score: float
    speech_share: float
    speech_time: float
    """The fraction of the clips' duration that is speech. Uniform attribution gives the same `speech_share`."""
    bands: list[float]


@dataclass(frozen=True)
class SetExplanation:
    set: str
    model: str
    groups: dict[str, GroupAttribution]
    figure: Path


def _explain_trial(model: Countermeasure, job: tuple[Trial, ExplainConfig, bool]) -> tuple[Explanation, list[float]]:
    trial, config, with_bands = job
    wave = read_trial(trial)
    explanation = explain_wave(model, wave, config)
    if not with_bands:
        return explanation, []
    view = create_view(model, wave)
    return explanation, explainers.shap_methods.compute_band_values(view, compute_background(view)).tolist()


def explain_trials(
    context: Context,
    targets: Sequence[str],
    *,
    model_names: Sequence[str],
    output_directory: Path | None,
    top: bool,
    bands: bool,
) -> list[TrialExplanation]:
    if not targets:
        raise CuratorError("Name trials or files to explain, or a whole set with --set.")
    check_output_directory(output_directory)
    directory, by_stem = (output_directory or context.root / "explanations").absolute(), dict[str, Trial]()
    for trial in (trial for target in dict.fromkeys(targets) for trial in resolve_trials_or_file(context, target)):
        stem = to_file_stem(trial.name)
        by_stem[stem if stem not in by_stem else f"{stem}-{len(by_stem) + 1}"] = trial
    load_model = partial(stored_models.load_stored_model, context)
    loaded = list(map(load_model, model_names)) or [load_model()]
    models = {record.name: model for record, model in loaded}
    engine, results = create_heatmap_engine(context), []
    with create_progress_bar("Explaining", len(by_stem) * len(models)) as progress:
        for stems in iter_chunks(by_stem, _CLIPS_PER_BATCH):
            comparisons: dict[str, dict[str, Explanation]] = defaultdict(dict)
            jobs = [(by_stem[stem], context.config.explain, bands) for stem in stems]
            for name, model in models.items():
                for stem, output in zip(stems, engine.map(_explain_trial, model, jobs), strict=True):
                    paths = [directory / f"{stem}.{name}{suffix}" for suffix in (".png", ".npz", ".top.png")]
                    with lock_derived_files(context, paths, [by_stem[stem]]):
                        result = _write_explanation(paths, by_stem[stem].name, name, *output, top)
                    if len(models) > 1:
                        comparisons[stem][name] = output[0]
                        result = replace(result, comparison=directory / f"{stem}.comparison.png")
                    results.append(result)
                    progress.update()
            for stem, explanations in comparisons.items():
                path, figure = directory / f"{stem}.comparison.png", explainers.figures.draw_comparison(explanations)
                with lock_derived_files(context, [path], [by_stem[stem]]):
                    write_file(path, figure)
    return results


def _write_explanation(
    paths: list[Path], trial_name: str, model_name: str, explanation: Explanation, bands: list[float], top: bool
) -> TrialExplanation:
    figure, arrays, top_figure = paths
    attribution, buffer = evidence.compute_class_attribution(explanation), io.BytesIO()
    write_file(figure, draw_heatmap(explanation, attribution))
    if top:
        write_file(top_figure, draw_heatmap(explanation, evidence.select_top_attribution(explanation), ": top 0.2 %"))
    np.savez(
        buffer,
        values=explanation.values,
        log_power=explanation.log_power,
        seconds=np.arange(len(explanation.values)) * explanation.frame_seconds,
        hertz=np.linspace(0, 8000, explanation.values.shape[1]),
        class_maps=attribution.maps,
        temporal=attribution.temporal_profile,
        spectral=attribution.spectral_profile,
        speech=evidence.compute_speech_mask(explanation),
        score=explanation.score,
        background_score=explanation.background_score,
    )
    write_file(arrays, buffer.getvalue())
    scores = explanation.score, explanation.background_score, explanation.sum_error
    speech_fraction, top_path = evidence.compute_speech_fraction(explanation), top_figure if top else None
    return TrialExplanation(trial_name, model_name, *scores, speech_fraction, bands or None, figure, arrays, top_path)


def explain_set(
    context: Context,
    set_name: str,
    *,
    model_name: str | None,
    by: str,
    clips_per_group: int,
    output_directory: Path | None,
) -> SetExplanation:
    """Average the attribution over a sample of each group. Trials with no value in `by` are grouped by label."""
    check_output_directory(output_directory)
    record, model = stored_models.load_stored_model(context, model_name)
    with context.db.read() as tx:
        trials = context.catalog.list_in_sets(tx, catalog.find_sets(tx, set_name))
    by, by_group = by.lower(), defaultdict(list)
    if by not in ("attack", "label") and not any(by in trial.attributes for trial in trials):
        raise CuratorError(f"The set '{set_name}' has no column '{by}'. Name one of its columns with --by.")
    for trial in trials:
        value = trial.attributes.get(by, "-")
        by_group[(trial.label or "all") if value == "-" else value].append(trial)
    sampled = [
        (group, trial)
        for group in sorted(by_group)
        for trial in filter_available_trials(context, sample_trials(by_group[group], clips_per_group))
    ]
    if not sampled:
        raise CuratorError(f"The set '{set_name}' has no readable audio.")
    jobs, rows = [(trial, context.config.explain, True) for _, trial in sampled], defaultdict(list)
    outputs = create_heatmap_engine(context).map(_explain_trial, model, jobs)
    with create_progress_bar("Explaining", len(sampled)) as progress:
        for (group, _), (explanation, bands) in zip(sampled, outputs, strict=True):
            speech_time = evidence.compute_speech_mask(explanation).mean()
            rows[group].append([explanation.score, evidence.compute_speech_fraction(explanation), speech_time, *bands])
            progress.update()
    means = np.array([np.mean(group_rows, axis=0) for group_rows in rows.values()])
    directory = (output_directory or context.root / "explanations").absolute()
    figure = directory / f"{escape_protocol_field(set_name)}.{record.name}.summary.png"
    write_file(figure, explainers.figures.draw_summary(list(rows), means[:, 3:], means[:, 1], means[:, 2]))
    groups = {
        name: GroupAttribution(len(rows[name]), score, speech_fraction, speech_time, bands)
        for name, (score, speech_fraction, speech_time, *bands) in zip(rows, means.tolist(), strict=True)
    }
    return SetExplanation(set_name, record.name, groups, figure)

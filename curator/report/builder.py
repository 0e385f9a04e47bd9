"""`report`: model progress, failures, labelling statistics and the next step, as one HTML file.

Its numbers are those of `evaluate`, `prevalence`, `model diff` and `status`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

from curator.analysis.checks.findings import Finding
from curator.analysis.checks.integrity import report_audio_failures
from curator.analysis.checks.runner import check_workspace
from curator.analysis.pool_map import build_pool_map
from curator.context import Context
from curator.errors import CuratorError
from curator.files import write_file
from curator.inference import stored_models
from curator.inference.outputs import score_by_content_key
from curator.labels.state import LabelState, read_label_state
from curator.learners.baselines import ComparedModel, read_compared_model
from curator.lineage.withdrawn_labels import count_withdrawn_labels
from curator.manifests.tables import check_output_path
from curator.progress import log_info, suppress_duplicate_logs
from curator.report import summaries
from curator.report.calls import CallOverview, build_call_overview, has_call_pool
from curator.report.charts import draw_result_charts
from curator.report.clips import Clip, load_audio, load_heatmaps
from curator.report.mistakes import MAX_GROUPS, SetMistakes, find_mistakes
from curator.report.model_changes import ModelChanges, build_model_changes
from curator.report.page import CLASS_TITLES, render_page
from curator.report.scorecard import Scorecard, build_scorecard
from curator.report.status import WorkspaceStatus, read_status
from curator.store import lineage
from curator.store.lineage import ModelRecord
from curator.trials.audio_files import lock_derived_files, verify_files
from curator.types import Trial

_MAX_EXAMPLES = 8  # Resource limit on the trials of the latest round that are embedded with audio and heatmap.
_MAX_CHECKED_PER_SET = 500  # Resource limit on the report's data check.


@dataclass
class _Sections:
    """The parts of the page that need a model or audio. Each keeps its default if it cannot be built."""

    calls: CallOverview | None = None
    mistakes: list[SetMistakes] = field(default_factory=list)
    changes: ModelChanges | None = None
    map: dict[str, Any] | None = None
    map_trials: list[Trial] = field(default_factory=list)
    examples: list[Clip] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    @property
    def clips(self) -> list[Clip]:
        clips = [clip for mistakes in self.mistakes for clip in mistakes.clips] + self.examples
        return clips + (self.calls.review_clips if self.calls else []) + (self.changes.clips if self.changes else [])

    @contextmanager
    def record_error(self, section: str) -> Iterator[None]:
        try:
            yield
        except CuratorError as error:
            self.errors.append(f"This report lacks {section}. {error}")


def write_report(context: Context, output: Path | None) -> Path:
    check_output_path(output, ".html", ".htm")
    output = (output or context.root / "reports" / "report.html").absolute()
    context.check_overwrite(output)
    with suppress_duplicate_logs():
        scorecard = build_scorecard(context)
        status, label_state = read_status(context), read_label_state(context)
        sections = _build_sections(context, status, label_state, scorecard)
    embedded_trials = sections.map_trials + [trial for clip in sections.clips for trial in clip.trials]
    warnings = _list_data_warnings(context, sections.findings, embedded_trials, label_state) + sections.errors
    for warning in warnings:
        log_info(warning)
    models_by_round: dict[int, dict[str, None]] = {number: {} for number in label_state.rounds}
    for item in label_state.items:
        models_by_round[item.round][item.model] = None
    html = render_page(
        name=context.root.name,
        date=date.today().isoformat(),
        status=status,
        call_summaries=summaries.summarize_calls(sections.calls) if sections.calls else [],
        summaries=[
            summaries.summarize_progress(scorecard, _find_latest_candidate(context, label_state)),
            summaries.summarize_failures(scorecard, sections.mistakes),
            summaries.summarize_gain(status.gain),
        ],
        warnings=warnings + [warning for warning in status.warnings if warning != status.next],
        scorecard=scorecard,
        charts=draw_result_charts(scorecard.sets),
        rounds=label_state.rounds,
        models_by_round=models_by_round,
        max_groups=MAX_GROUPS,
        check_limit=_MAX_CHECKED_PER_SET if any(info.trials > _MAX_CHECKED_PER_SET for info in status.sets) else None,
        **vars(sections),
    )
    with lock_derived_files(context, [output], embedded_trials):
        write_file(output, html)
    return output


def _build_sections(
    context: Context, status: WorkspaceStatus, label_state: LabelState, scorecard: Scorecard
) -> _Sections:
    sections = _Sections()
    with sections.record_error("the data check"):
        sections.findings = check_workspace(context, quick_limit=_MAX_CHECKED_PER_SET)
    if not status.model:
        return sections
    with sections.record_error("the model's results"):
        record, model = stored_models.load_stored_model(context, status.model)
        active = read_compared_model(context, record.name, model)
        sections.mistakes = [find_mistakes(context, results, active, len(scorecard.sets)) for results in scorecard.sets]
        sections.examples = _build_examples(context, active, label_state)
        with sections.record_error("the overview of calls"):
            if has_call_pool(context):
                sections.calls = build_call_overview(context, record, model, label_state, scorecard)
        with sections.record_error("the comparison with the previous model"):
            sections.changes = build_model_changes(context, record.name)
        with sections.record_error("the map"):
            sections.map, sections.map_trials = build_pool_map(context, record.name, model, label_state)
    load_audio(context, sections.clips)
    with sections.record_error("some heatmaps"):
        load_heatmaps(context, sections.clips)
    return sections


def _list_data_warnings(
    context: Context, findings: Sequence[Finding], embedded_trials: Sequence[Trial], label_state: LabelState
) -> list[str]:
    """Return the data check's errors. It reads a sample, so the audio of `embedded_trials` is verified as well."""
    failures = verify_files(context, list({t.id: t for t in embedded_trials if not t.problem}.values()))[1]
    errors = [*report_audio_failures(failures, label_state), *(f for f in findings if f.severity == "error")]
    return [f"{finding.summary} {finding.advice}" for finding in {error.kind: error for error in errors}.values()]


def _find_latest_candidate(context: Context, label_state: LabelState) -> ModelRecord | None:
    """Return the latest retrained model none of whose labels was withdrawn."""
    with context.db.read() as tx:
        outdated_names = count_withdrawn_labels(tx, label_state)
        records = [record for record in lineage.list_models(tx) if record.name not in outdated_names]
    return next((record for record in reversed(records) if "change" in record.details), None)


def _build_examples(context: Context, active: ComparedModel, label_state: LabelState) -> list[Clip]:
    """Return the first trials of the latest round, with the heatmaps that were drawn for it."""
    latest_round = max(label_state.rounds, default=None)
    items = [item for item in label_state.items if item.round == latest_round][:_MAX_EXAMPLES]
    with context.db.read() as tx:
        trials = context.catalog.get_by_id(tx, [item.trial_id for item in items])
    scores, clips = score_by_content_key(context, active.model, [trial for trial in trials if not trial.problem]), []
    for item, trial in zip(items, trials, strict=True):
        score, label = scores.get(trial.content_key), label_state.get_label(item.content_key)
        earlier_score = "" if item.model == active.name else f", which scored it {item.score:+.2f}"
        has_heatmap = not item.stale and context.get_heatmap_path(item.model, item.content_key).exists()
        clip = Clip(
            name=item.trial,
            trials=[trial],
            tag=CLASS_TITLES[label] if label else label_state.get_status(item),
            summary="" if score is None else f"score {score:+.2f} from '{active.name}'",
            note=f"Picked by '{item.model}'{earlier_score}: {item.reason}",
            heatmap_models=(item.model,) * has_heatmap,
        )
        clips.append(clip)
    return clips

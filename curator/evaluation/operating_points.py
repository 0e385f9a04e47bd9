"""A model's scores on labelled trials, and the calibration fitted on them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from curator.context import Context
from curator.evaluation.measures import to_score_arrays
from curator.inference.outputs import score_trials
from curator.labels import splits
from curator.labels.state import read_label_state
from curator.learners.baselines import ComparedModel, read_compared_model
from curator.manifests.scores import ScoreRow
from curator.metrics.calibration import Calibration, fit_calibration
from curator.models.base import Countermeasure
from curator.store import catalog
from curator.store.catalog import SetInfo
from curator.trials.audio_files import filter_available_trials
from curator.types import BONAFIDE, Floats, Ints, Trial

RANDOM_SAMPLE = "random sample"


@dataclass(frozen=True)
class LabelledScores:
    set: str
    rows: list[ScoreRow]
    """One row per label, so a call that was labelled as a whole has one row."""
    trials: list[Trial]
    """The trials that were scored."""
    excluded_count: int = 0
    """The number of labelled trials that have no score."""
    untrusted_count: int = 0
    """The number of labels that come from annotators, not from a trusted source."""
    trained_on_count: int = 0
    notes: list[str] = field(default_factory=list)
    by_recording: bool = False
    """Whether each row is already a whole recording."""

    @cached_property
    def scores(self) -> Floats:
        return to_score_arrays(self.rows)[0]

    @cached_property
    def classes(self) -> Ints:
        return to_score_arrays(self.rows)[1]

    @property
    def scores_by_class(self) -> tuple[Floats, Floats]:
        """The bona fide scores and the spoof scores."""
        return self.scores[self.classes == BONAFIDE], self.scores[self.classes != BONAFIDE]

    @property
    def has_both_classes(self) -> bool:
        return len(set(self.classes)) == 2


def build_score_row(trial: Trial, name: str, score: float) -> ScoreRow:
    """`name` is that of `trial`, or of its parent if the row stands for all of the parent's segments."""
    attributes = {**trial.attributes, "set": trial.set, "recording": trial.recording}
    if name == trial.name and trial.span.channel is not None:
        attributes["audio_channel"] = str(trial.span.channel)
    return ScoreRow(name, score, trial.label, attributes)


def score_labelled_sets(context: Context, model: Countermeasure, sets: Sequence[SetInfo]) -> LabelledScores:
    with context.db.read() as tx:
        trials = [trial for trial in context.catalog.list_in_sets(tx, sets, usable_only=False) if trial.label]
    available = filter_available_trials(context, [trial for trial in trials if not trial.problem])
    scores, scored = score_trials(context, model, available)
    units, keys = splits.group_into_label_units(scored), [trial.content_key for trial in scored]
    values = splits.compute_unit_scores(units, dict(zip(keys, scores.values.tolist(), strict=True)))
    rows = [build_score_row(unit[0], unit[0].parent, value) for unit, value in zip(units, values.tolist(), strict=True)]
    return LabelledScores(", ".join(info.name for info in sets), rows, scored, len(trials) - len(scored))


def score_labelled_pool(context: Context, compared: ComparedModel, *, trusted: bool = False) -> LabelledScores:
    """Return held-out scores of the labelled random sample or, with `trusted`, of the trials with trusted labels."""
    with context.db.read() as tx:
        label_state = read_label_state(context, tx)
        annotated = splits.deduplicate_trials(splits.load_annotated_trials(context, tx, label_state))
    trusted_keys = {key for key, consensus in label_state.consensus.items() if consensus.is_trusted}
    keys = trusted_keys if trusted else label_state.random_sample_keys
    trials = [trial for trial in annotated if trial.content_key in keys]
    scores = compared.compute_held_out_scores(context, trials)
    scored = [trial for trial in trials if trial.content_key in scores]
    return LabelledScores(
        set="trusted labels" if trusted else RANDOM_SAMPLE,
        rows=[build_score_row(trial, trial.name, scores[trial.content_key]) for trial in scored],
        trials=scored,
        excluded_count=len(trials) - len(scored),
        untrusted_count=sum(trial.content_key not in trusted_keys for trial in scored),
    )


def _score_dev_sets(context: Context, model: Countermeasure) -> LabelledScores:
    with context.db.read() as tx:
        sets = [info for info in catalog.list_sets(tx) if info.role == "dev"]
    return score_labelled_sets(context, model, sets)


def score_reference_set(context: Context, model_name: str, model: Countermeasure) -> LabelledScores | None:
    """Score the set that calibrates and compares models: dev, or else the random sample, if it has both classes."""
    if (dev := _score_dev_sets(context, model)).has_both_classes:
        return dev
    sample = score_labelled_pool(context, read_compared_model(context, model_name, model))
    return sample if sample.has_both_classes else None


def fit_model_calibration(context: Context, model_name: str, model: Countermeasure) -> Calibration | None:
    reference = score_reference_set(context, model_name, model)
    return fit_calibration(*reference.scores_by_class) if reference else None

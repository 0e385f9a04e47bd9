"""The data card of an export. It has no date and no path, so the same state gives the same text."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from curator.datasets.export.markdown import escape_markdown, format_markdown_table
from curator.datasets.export.rows import TRAIN_SPLIT, ExportRow, compute_version
from curator.datasets.export.splitting import get_speaker
from curator.labels.state import LabelState
from curator.progress import format_count
from curator.types import QueueItem

_LABEL_SOURCES = {
    "trusted": "trusted: from a train set's table, or from someone who knew the audio's origin",
    "listeners": "listeners: the consensus of people's answers, which can be wrong",
    "rule": "rule: given by a rule on the metadata that was not marked as trusted",
    "model": "model: model-labelled, so it repeats that model's errors",
}
_FORMAT_NOTES = {
    "csv": "Each row names a span of a source file. The audio is not copied.",
    "asvspoof": "The audio is 16 kHz mono FLAC, in the layout of ASVspoof 2019 LA. The dev part is the validation "
    "split. The eval part repeats it, so a figure on eval is not a test result. `trials.csv` has each clip's columns.",
    "parquet": "The audio is 16 kHz mono FLAC, embedded in the shards. Load it with `datasets.load_dataset(DIR)`.",
    "lhotse": "The audio is 16 kHz mono FLAC. Load a split with `lhotse.load_manifest`. The columns are custom fields "
    "of each cut's supervision, and the audio paths are absolute.",
}


def build_data_card(rows: Sequence[ExportRow], state: LabelState, format_name: str, model_name: str | None) -> str:
    subject = "Labelled speech for spoofing detection."
    if model_name:
        subject = (
            f"The trials that trained the model '{escape_markdown(model_name)}', with the labels and weights that it "
            "used. It trained on both splits. Its ancestors' data, and pool audio that only shaped its features or "
            "served self-training, are not listed."
        )
    paragraphs = [
        f"# Curated data set {compute_version(rows)}",
        f"{subject} {_FORMAT_NOTES[format_name]}",
        "The workspace records no licence or consent. Check both for each source before you share this data.",
        "## Sources",
        _format_counts("Set", rows, lambda row: f"{row.trial.set} ({'known' if row.is_known else 'unknown'})"),
        "Known rows are the base training set (T1). Unknown rows are a supplement from elsewhere, as in T2 and T3.",
        *_describe_splits(rows),
        *_describe_selection([row for row in rows if not row.is_base], state),
        *_describe_labels(rows, state),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _format_counts(title: str, rows: Sequence[ExportRow], get_group: Callable[[ExportRow], str]) -> str:
    groups = defaultdict(list)
    for row in rows:
        groups[get_group(row)].append(row)

    def build_row(name: str) -> tuple[object, ...]:
        members = groups[name]
        labels, recordings = Counter(row.label for row in members), {row.trial.digest for row in members}
        minutes = sum(trial.seconds for row in members for trial in row.segments) / 60
        return name, len(members), labels["bonafide"], labels["spoof"], len(recordings), f"{minutes:,.1f}"

    header = title, "Rows", "Bona fide", "Spoof", "Recordings", "Minutes"
    return format_markdown_table(header, map(build_row, sorted(groups)))


def _describe_splits(rows: Sequence[ExportRow]) -> list[str]:
    text = "No recording and no named speaker is in both splits."
    if unnamed_count := sum(get_speaker(row.trial) is None for row in rows):
        text += f" Of the rows, {unnamed_count:,} name no speaker, so their voices can be in both."
    if all(row.split == TRAIN_SPLIT for row in rows):
        text = "There is no validation split."
    return ["## Splits", _format_counts("Split", rows, lambda row: row.split), text]


def _describe_selection(rows: Sequence[ExportRow], state: LabelState) -> list[str]:
    if not rows:
        return []
    first_items = {item.content_key: item for item in reversed(state.items) if item.kind in ("pick", "audit")}

    def describe_row(row: ExportRow) -> str:
        item = first_items.get(row.trial.content_key)
        return _describe_item(item, state) if item and not row.is_bag else "Not queued: labelled by file, rule or model"

    sample_count = sum(row.trial.content_key in state.random_sample_keys and not row.is_bag for row in rows)
    bias = f"Of the {format_count(len(rows), 'pool row')}, {sample_count:,} were drawn at random from the whole pool."
    if sample_count < len(rows):
        bias += (
            " The others do not represent it. A selection strategy favours trials that its model finds hard, unusual "
            "or suspect, and labels from a file or rule cover whatever was looked into. Do not estimate the spoofed "
            "fraction or a deployed error rate from these rows, even from the validation split."
        )
    return ["## How the pool's trials were picked", _format_counts("Picked by", rows, describe_row), bias]


def _describe_item(item: QueueItem, state: LabelState) -> str:
    settings = state.rounds[item.round].settings
    method = "at random" if state.is_drawn_at_random(item) else f"{settings.get('strategy')}, with '{item.model}'"
    return f"Round {item.round}: {', '.join([method, *settings.get('filters', ())])}"


def _describe_labels(rows: Sequence[ExportRow], state: LabelState) -> list[str]:
    paragraphs = [
        "## Labels",
        _format_counts("`label_source`", rows, lambda row: _LABEL_SOURCES.get(row.label_source or "", "no label")),
        "`probability` is the estimated probability that the label is right. For a single vote by an annotator who "
        "was not measured, it is an assumption.",
    ]
    if bag_count := sum(row.is_bag for row in rows):
        paragraphs.append(
            f"Rows with `bag` set ({bag_count:,}) are calls that were labelled spoofed as a whole. Each holds a spoof "
            "somewhere, and a crop of it can be bona fide."
        )
    if vote_counts := Counter(vote.annotator for row in rows for vote in row.votes):
        paragraphs += ["## Annotators", _format_annotators(vote_counts, state), _describe_agreement(state)]
    return paragraphs


def _format_annotators(vote_counts: Counter[str], state: LabelState) -> str:
    statistics_by_name = {statistics.annotator: statistics for statistics in state.compute_annotator_statistics()}
    rows = []
    for name, count in sorted(vote_counts.items()):
        statistics, gold, accuracy = statistics_by_name.get(name), None, "not measured"
        if statistics and statistics.known_items:
            gold = f"{statistics.accuracy:.0%} of {statistics.known_items:,}"
        if statistics and (interval := statistics.reliability_interval):
            accuracy = f"{statistics.reliability:.0%} ({interval.low:.0%} to {interval.high:.0%})"
        rows.append((name, count, gold, accuracy))
    return format_markdown_table(("Annotator", "Votes here", "Right on gold items", "Estimated accuracy"), rows)


def _describe_agreement(state: LabelState) -> str:
    if (agreement := state.compute_agreement()) is None:
        return "No trial has two votes, so agreement was not measured."
    unlabelled_count = sum(consensus.label is None for consensus in state.consensus.values())
    return (
        f"Across the workspace, {agreement:.0%} of the pairs of votes on one trial agree. Doubtful and unusable trials "
        f"({unlabelled_count:,}) are left out of this set."
    )

"""`queue`: a round's trials and their statuses."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from curator.context import Context
from curator.labels.state import read_label_state
from curator.manifests.tables import write_table
from curator.store import rounds

_TABLE_COLUMNS = ("rank", "trial", "set", "path", "audio_channel", "start", "end", "kind", "score", "reason", "label")


@dataclass(frozen=True)
class QueueEntry:
    trial: str
    kind: str
    rank: int
    score: float
    confidence: float
    status: str
    reason: str
    heatmap: Path | None
    label: str | None
    votes: int
    votes_wanted: int
    sent: bool
    set: str
    path: str
    audio_channel: int | None
    start: float
    end: float
    """Like `start`, in seconds from the start of the file."""
    round: int
    wave: int
    model: str
    """The model that selected the trial. This field and those below record how the round was selected."""
    strategy: str
    seed: int
    filters: list[str]


def list_queue_entries(context: Context, number: int | None) -> list[QueueEntry]:
    with context.db.read() as tx:
        labels = read_label_state(context, tx)
        if number is None and not labels.rounds:
            return []
        round_ = rounds.find_round(tx, number)
        items = [item for item in labels.items if item.round == round_.number]
        trials = context.catalog.get_by_id(tx, [item.trial_id for item in items])
    strategy = round_.settings["strategy" if round_.settings["mode"] in ("select", "watch") else "mode"]
    return [
        QueueEntry(
            trial=item.trial,
            kind=item.kind,
            rank=item.rank,
            score=item.score,
            confidence=item.confidence,
            status=labels.get_status(item),
            reason=item.reason,
            heatmap=path if (path := context.get_heatmap_path(item.model, item.content_key)).exists() else None,
            label=labels.get_label(item.content_key),
            votes=len(labels.get_votes(item.content_key)),
            votes_wanted=item.required_votes,
            sent=item.sent,
            set=item.set,
            path=trial.span.location,
            audio_channel=trial.span.channel,
            start=trial.span.start,
            end=trial.end,
            round=item.round,
            wave=item.wave,
            model=item.model,
            strategy=strategy,
            seed=round_.seed,
            filters=round_.settings.get("filters", []),
        )
        for item, trial in zip(items, trials, strict=True)
    ]


def write_queue(path: Path, entries: Sequence[QueueEntry]) -> None:
    """Write a review list, which `label` reads back once its `label` column is filled in."""
    write_table(path, _TABLE_COLUMNS, ([getattr(entry, column) for column in _TABLE_COLUMNS] for entry in entries))

"""`model show`: what made a model, as data and as a model card. No model is loaded."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from curator.context import Context
from curator.datasets.export.markdown import escape_markdown, format_markdown_table
from curator.datasets.export.model_rows import load_model_rows, rewind_label_state
from curator.datasets.export.rows import compute_version
from curator.datasets.export.splitting import assign_splits
from curator.files import write_file
from curator.labels.state import read_label_state
from curator.lineage.adoption_status import AdoptionStatus, describe_models, read_adoption_statuses
from curator.manifests.tables import check_output_path
from curator.store import lineage
from curator.store.lineage import ComparisonDetails, ThresholdDetails

VALIDATION_HEADER = "Set", "Trials", "EER before", "EER after", "Change in points (95 %)"


@dataclass(frozen=True)
class ModelCard:
    name: str
    kind: str
    active: bool
    status: AdoptionStatus
    made_at: datetime
    fingerprint: str
    parent: str | None
    source: str | None
    """The argument of `model import`."""
    description: str | None
    data_version: str | None
    """The version of the export that it was imported with, or else of `export --model`."""
    training_rows: dict[str, int]
    """By set, label and label source, as in `pool, spoof, listeners`."""
    settings: dict[str, Any]
    seed: int | None
    threshold: ThresholdDetails | None
    validation: list[ComparisonDetails]
    """Against the model that was active, or a compressed model's teacher."""
    reason: str | None
    """Why it passed or failed validation."""
    notes: list[str]

    def list_facts(self) -> list[tuple[str, str | None]]:
        threshold = self.threshold and f"{self.threshold['value']:.4g} ({self.threshold['source']})"
        return [
            ("Kind", self.kind),
            ("Status", self.status + ", active" * self.active),
            ("Reason", self.reason),
            ("Made", f"{self.made_at:%Y-%m-%d %H:%M} UTC"),
            ("Fingerprint", self.fingerprint),
            ("Parent", self.parent),
            ("Imported from", self.source),
            ("Description", self.description),
            ("Data version", self.data_version),
            ("Seed", None if self.seed is None else str(self.seed)),
            ("Threshold", threshold or None),
        ]


def format_comparison(row: ComparisonDetails) -> tuple[object, ...]:
    """Return the cells under `VALIDATION_HEADER`."""
    eers = (None if eer is None else f"{100 * eer:.1f} %" for eer in (row["before"], row["after"]))
    change = row["change"] and f"{100 * row['change'][0]:+.1f} to {100 * row['change'][1]:+.1f}"
    return row["set"], row["trials"], *eers, change


def build_model_card(context: Context, name: str | None) -> ModelCard:
    with context.db.read() as tx:
        record, state = lineage.find_model(tx, name), read_label_state(context, tx)
        is_active, status = record.name == lineage.get_active_name(tx), read_adoption_statuses(tx)[record.name]
        notes = describe_models(tx, state)[record.name]
    details = record.details
    rows = load_model_rows(context, rewind_label_state(context, state, record), record)
    if export := details.get("trained_on"):
        data_version = None if export["assumed"] else next(iter(export["versions"]), None)
    else:
        data_version = compute_version(assign_splits(rows)) if rows else None
    pool_rows = [row for row in rows if row.label and not (row.is_base or row.is_bag)]
    if changed_count := sum(row.label != state.get_label(row.trial.content_key) for row in pool_rows):
        notes.append(f"The current consensus differs from {changed_count:,} of its labels.")
    if noisy := [row["set"] for row in details.get("comparisons", []) if row.get("noisy")]:
        notes.append(f"Wrong labels count as errors in the figures for {' and '.join(noisy)}.")
    settings = {
        f"{name}.{key}": value for name, section in details.get("config", {}).items() for key, value in section.items()
    }
    if "steps" in details:
        settings["training.compress_steps"] = details["steps"]
    groups = Counter(", ".join((row.trial.set, row.label or "no label", row.label_source or "-")) for row in rows)
    return ModelCard(
        name=record.name,
        kind=record.kind,
        active=is_active,
        status=status,
        made_at=record.made_at,
        fingerprint=record.fingerprint,
        parent=record.parent,
        source=details.get("source"),
        description=details.get("description"),
        data_version=data_version,
        training_rows=dict(sorted(groups.items())),
        settings=settings,
        seed=details.get("seed"),
        threshold=details.get("threshold"),
        validation=details.get("comparisons", []),
        reason=details.get("reason"),
        notes=notes,
    )


def write_model_card(path: Path, card: ModelCard) -> None:
    check_output_path(path, ".md")
    paragraphs = [
        f"# Model {escape_markdown(card.name)}",
        "A speech spoofing countermeasure. A higher score is more bona fide, and those above the threshold pass.",
        format_markdown_table(("Property", "Value"), (fact for fact in card.list_facts() if fact[1])),
        *map(escape_markdown, card.notes),
    ]
    if card.training_rows:
        table = format_markdown_table(("Set, label, label source", "Rows"), card.training_rows.items())
        paragraphs += ["## Training data", table, f"`curator export --model {card.name}` writes it, with a data card."]
    if card.validation:
        limit = "These trials were held out from training. The figures do not cover other channels or generators."
        paragraphs += [
            "## Validation",
            format_markdown_table(VALIDATION_HEADER, map(format_comparison, card.validation)),
            limit,
        ]
    if card.settings:
        paragraphs += ["## Settings", format_markdown_table(("Key", "Value"), card.settings.items())]
    write_file(path, "\n\n".join(paragraphs) + "\n")

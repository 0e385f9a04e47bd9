"""The headline of the active model's default evaluation, stored so that `status` can show it without a model."""

from dataclasses import asdict, astuple, dataclass, fields
from typing import TYPE_CHECKING, Any

from curator.context import Context
from curator.metrics.intervals import Interval
from curator.store import annotations, catalog, database, lineage
from curator.store.database import Transaction

if TYPE_CHECKING:  # `status` must start quickly, and `measures` imports the table readers
    from curator.evaluation.measures import Evaluation

_FACT = "evaluation"


@dataclass(frozen=True)
class EvaluationSummary:
    """The fields are those of `Evaluation`, and of its `at_model_threshold`."""

    set: str
    model: str
    bonafide: int
    spoof: int
    by_recording: bool
    is_conclusive: bool
    eer: float
    eer_interval: Interval
    real_rejected: float
    spoofs_accepted: float
    notes: list[str]


def describe_evaluation_inputs(context: Context, tx: Transaction) -> list[Any]:
    """Return JSON values that change whenever the active model, its threshold, a label or a set does."""
    record = lineage.find_model(tx, None) if lineage.get_active_name(tx) else None
    return [
        record and [record.name, record.fingerprint, record.threshold],
        annotations.count_annotations(tx),
        context.config.labels.certainty,
        [list(map(str, astuple(info))) for info in catalog.list_sets(tx)],
    ]


def store_evaluation(context: Context, result: "Evaluation", inputs: list[Any]) -> None:
    """`inputs` is what `describe_evaluation_inputs` returned before `result` was computed."""
    values = asdict(result)
    values |= values["at_model_threshold"]
    summary = {field.name: values[field.name] for field in fields(EvaluationSummary)}
    with context.db.write() as tx:
        database.set_fact(tx, _FACT, {"inputs": inputs, "summary": summary})


def read_current_evaluation(context: Context) -> EvaluationSummary | None:
    """Return what `evaluate` or the report last computed, or None if its inputs have changed since."""
    with context.db.read() as tx:
        stored = database.get_fact(tx, _FACT)
        if not stored or stored["inputs"] != describe_evaluation_inputs(context, tx):
            return None
    return EvaluationSummary(**stored["summary"] | {"eer_interval": Interval(*stored["summary"]["eer_interval"])})

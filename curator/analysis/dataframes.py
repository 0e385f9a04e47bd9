"""The workspace's trials and their embeddings, as DataFrames."""

import pandas as pd

from curator.context import Context
from curator.errors import CuratorError
from curator.inference import stored_models
from curator.inference.outputs import require_scored_trials, score_trials
from curator.labels.state import read_label_state
from curator.store import catalog
from curator.store.catalog import SetInfo
from curator.store.database import Transaction
from curator.trials.audio_files import filter_available_trials
from curator.types import Trial

_COLUMN_DTYPES = {
    **dict.fromkeys(["trial", "set", "role", "recording", "path"], "string"),
    "audio_channel": "Int64",
    **dict.fromkeys(["start", "end", "seconds"], "float64"),
    "label": "string",
    "probability": "float64",
    "votes": "int64",
    "set_aside": "string",
}


def _resolve_sets(tx: Transaction, name: str | None) -> list[SetInfo]:
    return catalog.find_sets(tx, name) if name else catalog.list_sets(tx)


def build_trials_frame(context: Context, set_name: str | None, *, set_aside: bool) -> pd.DataFrame:
    """Return one row per trial. A user's column named like a built-in one gets the prefix `other_`."""
    with context.db.read() as tx:
        sets, label_state = _resolve_sets(tx, set_name), read_label_state(context, tx)
        trials = context.catalog.list_in_sets(tx, sets, usable_only=not set_aside)
    roles = {info.name: info.role for info in sets}

    def build_row(trial: Trial) -> tuple[object, ...]:
        consensus = label_state.consensus.get(trial.content_key) if roles[trial.set] == "pool" else None
        label = (consensus.label, consensus.probability, len(consensus.votes)) if consensus else (trial.label, None, 0)
        names = trial.name, trial.set, roles[trial.set], trial.recording
        return (*names, *trial.span, trial.seconds, *label, trial.problem and trial.problem.kind)

    frame = pd.DataFrame(map(build_row, trials), columns=list(_COLUMN_DTYPES)).astype(_COLUMN_DTYPES)
    attributes = pd.DataFrame([trial.attributes for trial in trials], index=frame.index, dtype="string")
    attributes = attributes.rename(columns={name: f"other_{name}" for name in _COLUMN_DTYPES})
    return frame.join(attributes).drop(columns=[] if set_aside else ["set_aside"])


def build_embeddings_frame(
    context: Context, set_name: str | None, model_name: str | None, *, layers: bool
) -> pd.DataFrame:
    with context.db.read() as tx:
        trials = context.catalog.list_in_sets(tx, _resolve_sets(tx, set_name))
    record, model = stored_models.load_stored_model(context, model_name)
    scores, trials = score_trials(context, model, filter_available_trials(context, trials))
    require_scored_trials(len(trials), "the trials")
    vectors = scores.extras.get("layers", scores.embeddings) if layers else scores.embeddings
    if not vectors.shape[1]:
        raise CuratorError(f"The model '{record.name}' outputs only scores, and no embeddings.")
    index = pd.Index([trial.name for trial in trials], name="trial")
    return pd.DataFrame(vectors[:].reshape(len(trials), -1), index=index, copy=False)

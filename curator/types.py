"""Core types and the conventions that the whole product shares."""

from __future__ import annotations

import hashlib
import posixpath
import secrets
import unicodedata
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from curator.errors import AudioError

    Floats: TypeAlias = NDArray[np.floating[Any]]
    Ints: TypeAlias = NDArray[np.integer[Any]]
    Bools: TypeAlias = NDArray[np.bool_]
    Keys: TypeAlias = NDArray[np.bytes_]
    """Content keys."""
else:
    Floats = Ints = Bools = Keys = Any  # so that `--help` needs no NumPy

SAMPLE_RATE = 16_000
ROUNDING_SECONDS = 0.011  # segments' times, and so their ids, have two decimals

# Class 0 is spoof and class 1 is bona fide, so a higher score is more bona fide.
SPOOF, BONAFIDE = 0, 1
CLASS_NAMES = ("spoof", "bonafide")
VERDICTS = (*CLASS_NAMES, "unsure", "unusable")
SKIPPED, WITHDRAWN = "skipped", "withdrawn"
SPOOF_IN_PART = "spoof-in-part"  # the verdict on each segment of a call that contains a spoof at an unknown position

Role = Literal["pool", "train", "dev", "test"]
OutputKind = Literal["logits", "log-probabilities", "probabilities", "score"]


class Span(NamedTuple):
    """A time range of one recording, in seconds. `channel=None` mixes channels; `end=None` is the file's end."""

    location: str
    channel: int | None = None
    start: float = 0.0
    end: float | None = None


def compute_content_key(digest: str, channel: int | None, start: float, end: float | None) -> str:
    """Identify audio by its bytes and span. Copies share a key, and so share scores and labels."""
    if channel is None and not start and end is None:
        return digest
    return hashlib.sha256(f"{digest}|{channel}|{start:.4f}|{end or 0:.4f}".encode()).hexdigest()[:32]


@dataclass(frozen=True, slots=True)
class Trial:
    """A span of a recording that is scored or annotated as a unit."""

    id: int
    name: str
    """The user's id."""
    set: str
    parent: str
    """The user's id for the file or row that this came from; differs from `name` if that was cut or split."""
    content_key: str
    span: Span
    seconds: float
    label: str | None = None
    """The label that came with the manifest."""
    attributes: dict[str, str] = field(default_factory=dict)
    digest: str = ""
    stamp: str = ""
    speech: float = 1.0
    """The fraction of the span that sounds like speech."""
    problem: AudioError | None = None
    """The error that excludes the trial from use."""
    recording: str = ""
    """The id of its file, which no other file in the set has. It groups channels and spans."""
    excerpt: bool = False
    """Part of another trial, named by a label. It is trained on, but neither counted nor listed with its set."""

    @property
    def end(self) -> float:
        """In seconds from the start of the file, also where the span runs to its end."""
        return self.span.end or self.span.start + self.seconds


def format_segment_name(name: str, start: float, end: float | None) -> str:
    return f"{name}@{start:.2f}-{end or 0:.2f}" if start or end else name


def format_channel_name(name: str, channel: int | None) -> str:
    return name if channel is None else f"{name}-ch{channel}"


@lru_cache(maxsize=1)  # a file's trials are consecutive
def get_file_stem(location: str) -> str:
    """Return the file name without its extension, in Unicode NFC."""
    return unicodedata.normalize("NFC", posixpath.splitext(location.rpartition("/")[2])[0])


class RowArray(Protocol):
    """An (n, d) array, possibly on disk. Indexing it with a slice or an index array returns an ndarray."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Any, /) -> Floats: ...


@dataclass(frozen=True)
class Scores:
    """A model's output on some trials, aligned row by row."""

    ids: Keys
    logits: Floats
    """(n, 2), in class order."""
    embeddings: RowArray
    """(n, d); d is 0 for a model without any."""
    output: OutputKind = "logits"
    extras: dict[str, RowArray] = field(default_factory=dict)
    """Other named outputs, such as inner layers or a confidence branch."""
    threshold: float = 0.0
    """The model's operating point: it accepts the scores above this."""

    @property
    def values(self) -> Floats:
        """The CM score: higher is more bona fide."""
        if "score" in self.extras:
            return self.extras["score"][:]
        return self.logits[:, BONAFIDE] - self.logits[:, SPOOF]

    @property
    def margins(self) -> Floats:
        """Each score minus the threshold."""
        return self.values - self.threshold

    @property
    def richest(self) -> RowArray:
        """Inner layers where the model has them. On a new domain the last embedding encodes little but the score."""
        return self.extras.get("layers", self.embeddings if self.embeddings.shape[1] else self.logits)

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True, slots=True)
class Annotation:
    """One annotator's verdict on one trial at one time."""

    trial: str
    annotator: str
    verdict: str
    """One of `VERDICTS`, `spoof-in-part`, `skipped`, or `withdrawn` when the annotation was deleted or undone."""
    said_at: datetime
    regions: tuple[tuple[float, float], ...] = ()
    origin: str = ""
    """Identifies the annotation at its source, so that an edit supersedes it."""
    task: str = ""
    """Identifies the Label Studio task that holds it."""
    round: int | None = None
    content_key: str = ""
    trusted: bool = False
    """The annotator knows where the clip came from, and did not judge by ear."""
    trial_id: int = 0
    source: str = ""
    """The file that `label` read it from."""
    bag: str = ""
    """Identifies the segments of which a `spoof-in-part` asserts that at least one is spoofed."""


def format_studio_user(number: int | str) -> str:
    """Return the name of an annotator known only by number, as in Label Studio's exports."""
    return f"Label Studio user {number}"


@dataclass(frozen=True)
class StudioSnapshot:
    """Label Studio's annotations at one time. `Annotation.trial` is the task's `clip_id`."""

    annotations: list[Annotation] = field(default_factory=list)
    tasks: dict[str, datetime] = field(default_factory=dict)
    """When each task last changed. An annotation missing from a task listed here was deleted."""


@dataclass(frozen=True)
class Round:
    """One batch of work for annotators, filled in one or more waves."""

    number: int
    state: str
    """`preparing` while `select` draws and sends, then `open`, then `closed` or `cancelled`."""
    model: str
    budget: int
    seed: int
    settings: dict[str, Any]
    opened_at: datetime
    key: str
    """Random; marks this round's project in Label Studio."""

    @classmethod
    def create(cls, model: str, budget: int, seed: int, settings: dict[str, Any], state: str = "preparing") -> Round:
        """Return an unsaved round. Its number is 0 until the store assigns one."""
        return cls(0, state, model, budget, seed, settings, datetime.now(UTC), secrets.token_hex(8))

    @property
    def is_open(self) -> bool:
        return self.state in ("preparing", "open")


@dataclass(frozen=True, slots=True)
class QueueItem:
    """One entry in a round's queue."""

    token: str
    round: int
    wave: int
    rank: int
    trial_id: int
    content_key: str
    kind: str
    """`pick`, `audit`, `known` or `second-opinion`."""
    required_votes: int
    model: str
    score: float
    confidence: float
    reason: str
    trial: str
    set: str
    sent: bool = False
    stale: bool = False
    """The trial's audio has changed or been removed since it was queued."""

"""The tables. Changing one needs a migration in `migrations/versions` and a new `REVISION`."""

from datetime import UTC, datetime

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Dialect,
    Double,
    ForeignKey,
    Integer,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    UniqueConstraint,
    false,
)

REVISION = "0003"


class UtcDateTime(TypeDecorator[datetime]):
    """A timestamp stored as naive UTC, since SQLite drops the time zone."""

    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "ix": "ix_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
    }
)

facts = Table(
    "facts",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", JSON, nullable=False),
)

sets = Table(
    "sets",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("name", Text, nullable=False, unique=True),
    Column("role", Text, nullable=False),
    Column("known", Boolean, nullable=False),
    # Kept up to date by every writer of `trials`, so that `status` need not count a million rows.
    Column("totals", JSON, nullable=False),
)

trials = Table(
    "trials",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("set_id", ForeignKey("sets.id"), nullable=False),
    Column("name", Text, nullable=False),
    Column("parent", Text, nullable=False),
    # Relative to the workspace if the audio lies inside it.
    Column("location", Text, nullable=False),
    Column("stamp", Text, nullable=False),
    Column("digest", Text, nullable=False),
    Column("channel", Integer),
    Column("start_seconds", Double, nullable=False),
    Column("end_seconds", Double),
    Column("content", Text, nullable=False, index=True),
    Column("seconds", Double, nullable=False),
    Column("speech", Double, nullable=False),
    Column("label", Text),
    Column("attributes", JSON(none_as_null=True)),
    Column("problem", Text),
    Column("problem_detail", Text),
    Column("recording", Text, nullable=False, server_default=""),
    # Of `location`, for lookups by path suffix.
    Column("file_stem", Text, nullable=False, server_default=""),
    Column("excerpt", Boolean, nullable=False, server_default=false()),
    UniqueConstraint("name", "set_id"),
)

models = Table(
    "models",
    metadata,
    Column("name", Text, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("fingerprint", Text, nullable=False),
    Column("parent", ForeignKey("models.name")),
    Column("made_at", UtcDateTime, nullable=False),
    # A hash of the labels, settings and seed. A job with the same hash is skipped.
    Column("recipe", Text),
    Column("details", JSON, nullable=False),
)

model_labels = Table(
    "model_labels",
    metadata,
    Column("model", ForeignKey("models.name"), primary_key=True),
    Column("content", Text, primary_key=True),
    Column("label", Text),
    Column("weight", Double, nullable=False),
)

rounds = Table(
    "rounds",
    metadata,
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("key", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("model", ForeignKey("models.name"), nullable=False),
    Column("budget", Integer, nullable=False),
    Column("seed", BigInteger, nullable=False),
    Column("settings", JSON, nullable=False),
    Column("opened_at", UtcDateTime, nullable=False),
)

items = Table(
    "items",
    metadata,
    # Random. The only name that Label Studio sees, since users' ids can reveal the label.
    Column("token", Text, primary_key=True),
    Column("round", ForeignKey("rounds.number"), nullable=False),
    Column("wave", Integer, nullable=False),
    Column("rank", Integer, nullable=False),
    Column("trial_id", ForeignKey("trials.id"), nullable=False, index=True),
    Column("content", Text, nullable=False, key="content_key"),
    Column("kind", Text, nullable=False),
    Column("votes_wanted", Integer, nullable=False, key="required_votes"),
    Column("model", ForeignKey("models.name"), nullable=False),
    Column("score", Double, nullable=False),
    Column("confidence", Double, nullable=False),
    Column("reason", Text, nullable=False),
    Column("sent", Boolean, nullable=False),
    UniqueConstraint("round", "content_key"),
)

# Append-only. `content` identifies the annotated audio, so a label never applies to a changed file.
annotations = Table(
    "annotations",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("trial_id", ForeignKey("trials.id"), nullable=False, index=True),
    Column("content", Text, nullable=False, key="content_key"),
    Column("round", ForeignKey("rounds.number")),
    Column("annotator", Text, nullable=False),
    Column("verdict", Text, nullable=False),
    Column("trusted", Boolean, nullable=False),
    Column("regions", JSON, nullable=False),
    Column("origin", Text, nullable=False),
    Column("task", Text, nullable=False),
    Column("said_at", UtcDateTime, nullable=False),
    Column("recorded_at", UtcDateTime, nullable=False),
    Column("source", Text, nullable=False, server_default=""),
    Column("bag", Text, nullable=False, server_default=""),
)

# Consensus probabilities of earlier formats, kept so that an upgrade changes no label. Only migrations insert
# rows. A row is deleted when its audio is annotated again, or one of its voters answers a gold item.
pinned_consensus = Table(
    "pinned_consensus",
    metadata,
    Column("content", Text, primary_key=True),
    Column("bonafide_probability", Double, nullable=False),
)

# Recordings that `forget` erased, so that `add` skips them.
tombstones = Table(
    "tombstones",
    metadata,
    Column("digest_hash", Text, primary_key=True),
)

# Reports and explanations, with the audio that each contains, so that `forget` finds them wherever they were written.
derived_files = Table(
    "derived_files",
    metadata,
    Column("path", Text, primary_key=True),
    Column("content", Text, primary_key=True),
)

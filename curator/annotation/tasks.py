"""Typed views of the server's task and upload records."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

Json = dict[str, Any]


def build_filter(column: str, operator: str, value_type: str, value: object) -> Json:
    """Return one condition of a Data Manager filter."""
    return {"filter": f"filter:tasks:{column}", "operator": operator, "type": value_type, "value": value}


UNANSWERED_FILTER = build_filter("total_annotations", "equal", "Number", 0)


class Upload(NamedTuple):
    id: int
    path: str  # upload/PROJECT/RANDOM-NAME

    @property
    def name(self) -> str:
        return get_upload_name(self.path)


def get_upload_name(path: str) -> str:
    return path.rpartition("/")[2].partition("-")[2]


def get_upload_stem(path: str) -> str:
    """Return the file name prefix that a clip's audio, heatmap and excerpt share."""
    return get_upload_name(path).partition(".")[0]


@dataclass(frozen=True)
class Task:
    json: Json

    @property
    def id(self) -> int:
        return int(self.json["id"])

    @property
    def data(self) -> Json:
        return dict(self.json["data"])

    @property
    def token(self) -> str:
        """The token of the task's queue item. Empty for a practice task or a placeholder."""
        return str(self.json["data"].get("clip_id", ""))

    @property
    def audio_url(self) -> str:
        return str(self.json["data"].get("audio", ""))

    @property
    def uploads(self) -> list[Upload]:
        """The task's uploads. They are stored in its metadata, because an account can list only its own."""
        return [Upload(*fields) for fields in (self.json.get("meta") or {}).get("uploads", ())]

    @property
    def created_at(self) -> datetime:
        return datetime.fromisoformat(self.json["created_at"])

    @property
    def updated_at(self) -> datetime:
        return datetime.fromisoformat(self.json["updated_at"])

    @property
    def answer_count(self) -> int:
        return sum(not annotation["was_cancelled"] for annotation in self.json["annotations"])

    @property
    def has_annotations(self) -> bool:
        """Whether the task was answered or skipped."""
        return bool(self.json["annotations"])

    @property
    def has_draft(self) -> bool:
        return bool(self.json.get("draft_exists"))

    @property
    def is_served(self) -> bool:
        return not self.json["is_labeled"]

    @property
    def remaining_answers(self) -> int:
        """The number of further answers that the server will collect."""
        return max(0, int(self.json["overlap"]) - self.answer_count) if self.is_served else 0

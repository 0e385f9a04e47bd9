"""Label Studio project settings: the labelling page, its notices and the Data Manager tabs."""

from html import escape
from importlib import resources

from jinja2 import Template
from markdown_it import MarkdownIt

from curator.annotation.tasks import UNANSWERED_FILTER, Json, build_filter

_MAX_TITLE_LENGTH = 50  # the server's limit
_MAX_VIEWERS = 20  # this many open pages lock a task; any value above 1 stops one visitor from locking out the owner
_MAX_PRACTICE_ANNOTATIONS = 10_000  # effectively unlimited, so that every annotator is served every practice task
_CLASS_TITLES = {"bonafide": "bona fide", "spoof": "a spoof"}
_VISIBLE_COLUMNS = ("id", "completed_at", "data.audio")
_COLUMNS = (
    *("id", "inner_id", "completed_at", "total_annotations", "cancelled_annotations", "total_predictions"),
    *("annotators", "annotations_results", "annotations_ids", "predictions_score", "predictions_model_versions"),
    *("predictions_results", "file_upload", "storage_filename", "created_at", "updated_at", "updated_by"),
    *("avg_lead_time", "draft_exists", "data.audio", "data.clip_id", "data.heatmap", "data.excerpt", "data.note"),
)

# The links serve a server without the extension, whose script loads the next clip and resolves `queue-link`.
# Without `data-external`, Label Studio's router handles the click, and keeps the old project in the editor.
WAITING_NOTICE = (
    "<p class='notice waiting'>You are up to date. <a data-external href='?labeling=1'>Check for new clips.</a></p>"
)
_QUEUE_LINK = "<a data-external class='queue-link' href='{url}/projects/'>Open your queue</a>, which has your name."
WITHDRAWN_NOTE = "<p class='withdrawn'>This clip is no longer needed.</p>"


def _read_resource(name: str) -> str:
    return resources.files("curator.annotation").joinpath(name).read_text(encoding="utf-8")


def _format_title(name: str, workspace_name: str) -> str:
    return f"{name} ({workspace_name})"[:_MAX_TITLE_LENGTH]


def _escape_css(text: str) -> str:
    """Escape `text` for a CSS string inside XML."""
    return "".join(char if char.isalnum() else f"\\{ord(char):06x}" for char in text)


def _build_page_settings(marker: str, *, owner: str = "", is_shared: bool = False) -> Json:
    style = Template(_read_resource("labelling.css")).render(owner=_escape_css(owner), is_shared=is_shared)
    guide = MarkdownIt().enable("table").render(_read_resource("annotators.md"))
    return {
        "label_config": Template(_read_resource("labelling.xml")).render(marker=marker, style=style),
        "expert_instruction": f"<style>{_read_resource('guide.css')}</style><div class='guide'>{guide}</div>",
        "enable_empty_annotation": False,
        "show_collab_predictions": False,
    }


def build_media_settings(marker: str, workspace_name: str) -> Json:
    """Return the settings of the media project. It is separate because a labelling project rejects uploads."""
    return {
        "title": _format_title("Media, do not delete", workspace_name),
        "description": "Holds the audio and heatmaps. There is nothing to label here.",
        "label_config": f'<View className="{marker}"/>',
    }


def build_personal_settings(marker: str, workspace_name: str, owner: str) -> Json:
    return _build_page_settings(marker, owner=owner) | {
        "title": _format_title(owner, workspace_name),
        "description": f"Clips for {owner}. If that is you, open this and press Label All Tasks.",
        "maximum_annotations": _MAX_VIEWERS,
    }


def build_shared_settings(marker: str, workspace_name: str, lead_email: str) -> Json:
    return _build_page_settings(marker, owner=lead_email, is_shared=True) | {
        "title": _format_title("Anyone", workspace_name),
        "description": "If no project has your name yet, open this one and press Label All Tasks.",
    }


def build_practice_settings(marker: str, workspace_name: str) -> Json:
    return _build_page_settings(marker) | {
        "title": _format_title("Practice", workspace_name),
        "description": "Start here. Choose a verdict and see at once whether it is right. Nothing is counted.",
        "maximum_annotations": _MAX_PRACTICE_ANNOTATIONS,
        "show_instruction": True,
    }


def format_link_notice(text: str, server_url: str) -> str:
    """Return a notice that shows `text`, then a link to the reader's queue."""
    return f"<p class='notice'>{text} {_QUEUE_LINK.format(url=escape(server_url))}</p>"


def format_context_players(turns_url: str, side_url: str) -> str:
    """Return native players. Unlike an Audio tag, they download nothing until they are played."""
    players = (("turns", "Adjacent turns", turns_url), ("side", "Whole side", side_url))
    return "<div class='context'>{}</div>".format(
        "".join(
            f"<span class='{name}-title'>{title}<audio class='{name}' controls preload='none' src='{escape(url)}'>"
            "</audio></span>"
            for name, title, url in players
        )
    )


def format_feedback(label: str) -> str:
    """Return HTML that the style sheet reveals once a verdict is selected, prefixed with 'Right' or 'Wrong'."""
    return f"<p class='feedback {label}'>This clip is <b>{_CLASS_TITLES[label]}</b>. Listen again, then submit.</p>"


def _build_tab(title: str, *filters: Json) -> Json:
    hidden = [f"tasks:{column}" for column in _COLUMNS if column not in _VISIBLE_COLUMNS]
    return {
        "title": title,
        "type": "list",
        "target": "tasks",
        "filters": {"conjunction": "and", "items": list(filters)},
        "hiddenColumns": {"explore": hidden, "labeling": [*hidden, "tasks:completed_at", "tasks:data.audio"]},
    }


QUEUE_TABS = (
    _build_tab("To do", UNANSWERED_FILTER, build_filter("data.note", "not_contains", "String", "withdrawn")),
    _build_tab("Answered", build_filter("total_annotations", "greater", "Number", 0)),
)
PRACTICE_TABS = (_build_tab("Clips"),)

"""Pulling annotations from Label Studio, and withdrawing tasks."""

from collections.abc import Sequence

from curator import annotation
from curator.annotation import connection
from curator.context import Context
from curator.errors import StudioUnavailable
from curator.labels.annotations import AnnotationCounts, record_snapshot
from curator.labels.state import read_label_state
from curator.progress import log_info
from curator.types import QueueItem

SENDING_LOCK = "sending a round"
_RESERVED_TASKS = 5  # never withdrawn: the open task, plus work for while replacements are drawn; a heuristic


def pull_projects(context: Context) -> tuple["annotation.projects.StudioProjects", AnnotationCounts]:
    """Record the server's annotations. Ended rounds are included, because answers can arrive or change late."""
    with context.lock_job("pulling labels"):  # an older snapshot must not be applied after a newer one
        projects = connection.fetch_projects(context)
        return projects, record_snapshot(context, projects.build_snapshot())


def pull_annotations(context: Context) -> AnnotationCounts:
    return pull_projects(context)[1]


def remove_pending_tasks(projects: "annotation.projects.StudioProjects", tokens: set[str]) -> None:
    for queue in projects.queues:
        projects.remove_tasks(queue, [task for task in queue.pending_tasks if task.token in tokens])


def withdraw_items(context: Context, items: Sequence[QueueItem]) -> list[QueueItem]:
    """Withdraw and return those `items` that have no annotation or draft and are not at the head of a queue.

    The caller must end or delete them before the next delivery, which would send them again.
    """
    with context.lock_job(SENDING_LOCK):
        if not (connection.is_configured(context) and any(item.sent for item in items)):
            return _filter_unanswered(context, items)
        projects, _ = pull_projects(context)
        reserved_tokens: set[str] = set()
        for queue in projects.queues:
            reserved_tokens.update(task.token for task in projects.get_head_tasks(queue, _RESERVED_TASKS))
            # A task that was finished while it may have been open can still receive an answer.
            reserved_tokens.update(task.token for task in queue.tasks.values() if task.has_draft or not task.is_served)
        withdrawable = [item for item in _filter_unanswered(context, items) if item.token not in reserved_tokens]
        remove_pending_tasks(projects, {item.token for item in withdrawable})
        pull_annotations(context)  # the server keeps a task that was answered concurrently
        return _filter_unanswered(context, withdrawable)


def _filter_unanswered(context: Context, items: Sequence[QueueItem]) -> list[QueueItem]:
    answered = {(answer.round, answer.content_key) for answer in read_label_state(context).history}
    return [item for item in items if (item.round, item.content_key) not in answered]


def pull_if_available(context: Context) -> None:
    """Pull annotations if a server is configured. An unreachable server is logged and is not an error."""
    if not connection.is_configured(context):
        return
    try:
        counts = pull_annotations(context)
        log_info(f"Pulled {counts.new:,} new and {counts.changed + counts.withdrawn:,} changed annotations.")
    except StudioUnavailable as error:
        log_info(f"{error} Training on the labels pulled before.")

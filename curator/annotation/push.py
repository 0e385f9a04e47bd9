"""`studio push`: updating the annotators' queues, once or periodically."""

import time
from dataclasses import dataclass

from curator.annotation.delivery import AnnotatorQueue, sync_queues
from curator.context import Context
from curator.errors import CuratorError, StudioUnavailable
from curator.labels.state import read_label_state
from curator.progress import format_count, log_info, suppress_duplicate_logs
from curator.store import rounds


@dataclass(frozen=True)
class PushResult:
    round: int
    pushed: int
    url: str | None
    queues: list[AnnotatorQueue]
    """Each annotator's URL and number of pending tasks, over all rounds."""


def push_tasks(context: Context, *, expect_more: bool = False) -> list[PushResult]:
    """Update the queues, and return one result for each round that has pending items."""
    result = sync_queues(context, expect_more=expect_more)
    round_numbers = sorted({item.round for item in read_label_state(context).list_pending_items()})
    with context.db.write() as tx:
        for number in round_numbers:
            rounds.update_round(tx, number, only_if_state="preparing", state="open")
    return [PushResult(number, result.pushed[number], result.url, result.queues) for number in round_numbers]


def push_until_complete(context: Context, *, interval: float) -> list[PushResult]:
    """Push every `interval` seconds until no item is pending. Retry while the server is unavailable."""
    if not interval > 0:
        raise CuratorError(f"interval={interval:g} is out of range: expected more than 0 seconds.")
    with suppress_duplicate_logs():
        while True:
            try:
                if not (results := push_tasks(context, expect_more=True)):
                    return push_tasks(context)  # removes the waiting notices
                for queue in results[0].queues:
                    log_info(f"{queue.annotator} works at {queue.url}")
                log_info(f"{format_count(len(read_label_state(context).list_pending_items()), 'clip')} pending.")
            except StudioUnavailable as error:
                log_info(f"{error} Retrying every {interval:g} s.")
            time.sleep(interval)

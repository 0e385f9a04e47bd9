"""`round close` and `round cancel`."""

from dataclasses import dataclass

from curator.annotation import sync
from curator.context import Context
from curator.errors import CuratorError, StudioError
from curator.labels.state import read_label_state
from curator.progress import log_info
from curator.store import rounds


@dataclass(frozen=True)
class EndRoundResult:
    round: int
    state: str
    freed: int


def end_round(context: Context, number: int | None, state: str) -> EndRoundResult:
    """Remove the round's pending tasks and free its unanswered trials. Existing and late labels are kept."""
    with context.lock_job(sync.SENDING_LOCK):
        with context.db.read() as tx:
            round_ = rounds.find_round(tx, number)
            sent_tokens = {item.token for item in rounds.list_items(tx, round_.number) if item.sent}
        if not round_.is_open:
            raise CuratorError(f"Round {round_.number} is already {round_.state}.")
        if sent_tokens:
            try:
                sync.remove_pending_tasks(sync.pull_projects(context)[0], sent_tokens)
            except StudioError as error:
                log_info(f"{error} The next `curator studio push` will stop the round's tasks, and fetch its labels.")
        labels = read_label_state(context)
        with context.db.write() as tx:
            rounds.update_round(tx, round_.number, state=state)
    freed_count = sum(not labels.get_votes(item.content_key) for item in labels.list_pending_items(round_.number))
    return EndRoundResult(round_.number, state, freed_count)

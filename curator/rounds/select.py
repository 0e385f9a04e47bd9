"""`select`: opens a round."""

from curator import limits
from curator.annotation.delivery import deliver_round
from curator.context import Context
from curator.learners.training import load_or_fit_model
from curator.models.base import Countermeasure
from curator.progress import log_info
from curator.rounds import waves
from curator.rounds.early_wave import open_round_with_early_wave
from curator.rounds.filters import PoolFilters
from curator.rounds.waves import SELECTION_LOCK, SelectResult, build_round_settings
from curator.store import rounds
from curator.store.database import Transaction
from curator.types import Round


def select_round(
    context: Context, budget: int, *, seed: int, filters: PoolFilters, heatmaps: bool, push: bool
) -> SelectResult:
    """Open and publish a round. Repeating an interrupted call finishes its round, and spends no second budget."""
    limits.check_budget(budget)
    limits.check_seed(seed)
    with context.lock_job(SELECTION_LOCK):
        record, model = load_or_fit_model(context)
        settings = build_round_settings(context, model, heatmaps, "select") | filters.to_settings()
        planned = Round.create(record.name, budget, seed, settings)
        with context.db.read() as tx:
            interrupted = _find_interrupted_round(tx, planned)
        round_ = interrupted or open_round_with_early_wave(context, planned, model)
        if round_ and waves.has_only_early_wave(round_):
            return _complete_round(context, round_, model, push)
        round_ = round_ or waves.add_first_wave(context, planned, model, size=budget, gold_count=settings["known"])
        return waves.publish_round(context, round_, push)


def _complete_round(context: Context, round_: Round, model: Countermeasure, push: bool) -> SelectResult:
    """Deliver the early wave, then select and publish the rest of the budget."""
    early = deliver_round(context, round_, push=push)
    with context.db.read() as tx:
        size = round_.budget - len(rounds.list_items(tx, round_.number))
    completed = waves.add_wave(context, round_, round_.model, model, size=size, gold_count=round_.settings["known"])
    result = waves.publish_round(context, completed or round_, push)
    result.delivery.heatmaps += early.heatmaps
    result.delivery.pushed += early.pushed
    return result


def _find_interrupted_round(tx: Transaction, planned: Round) -> Round | None:
    for round_ in rounds.list_rounds(tx):
        is_same = (round_.model, round_.budget, round_.seed) == (planned.model, planned.budget, planned.seed)
        if round_.state == "preparing" and is_same and planned.settings.items() <= round_.settings.items():
            log_info(f"Finishing round {round_.number}, which was interrupted.")
            return round_
    return None

"""Rounds and their queue items."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any

from sqlalchemy import delete, func, insert, select, update

from curator.errors import CuratorError
from curator.store.database import Transaction, iter_chunks
from curator.store.schema import items, rounds, sets, trials
from curator.types import QueueItem, Round


def list_rounds(tx: Transaction) -> list[Round]:
    return [Round(**row._asdict()) for row in tx.execute(select(rounds).order_by(rounds.c.number))]


def find_round(tx: Transaction, number: int | None) -> Round:
    """Return round `number`, or the latest round if it is None."""
    all_rounds = list_rounds(tx)
    if not all_rounds:
        raise CuratorError("There are no rounds yet. Open one with `curator select --budget N`.")
    if number is None:
        return all_rounds[-1]
    if not 1 <= number <= len(all_rounds):
        raise CuratorError(f"There is no round {number}. The latest is {len(all_rounds)}.")
    return all_rounds[number - 1]


def open_round(tx: Transaction, planned: Round, extra_settings: dict[str, Any]) -> Round:
    """Insert `planned` with the next round number, and with `extra_settings` added to its settings."""
    number = (tx.scalar(select(func.max(rounds.c.number))) or 0) + 1
    opened = replace(planned, number=number, settings=planned.settings | extra_settings)
    tx.execute(insert(rounds).values(asdict(opened)))
    return opened


def update_round(tx: Transaction, number: int, *, only_if_state: str | None = None, **values: Any) -> None:
    conditions = [rounds.c.state == only_if_state] if only_if_state else []
    tx.execute(update(rounds).where(rounds.c.number == number, *conditions).values(values))


def add_items(tx: Transaction, new_items: Sequence[QueueItem]) -> None:
    if new_items:
        tx.execute(insert(items), [{column.key: getattr(item, column.key) for column in items.c} for item in new_items])


def remove_items(tx: Transaction, tokens: Iterable[str]) -> None:
    for chunk in iter_chunks(tokens):
        tx.execute(delete(items).where(items.c.token.in_(chunk)))


def list_items(tx: Transaction, number: int | None = None) -> list[QueueItem]:
    """Return the items of round `number`, or of all rounds, ordered by round and rank."""
    stale = (trials.c.content != items.c.content_key) | trials.c.problem.is_not(None)
    columns = [column.label(column.key) for column in items.c]
    query = select(*columns, trials.c.name.label("trial"), sets.c.name.label("set"), stale.label("stale"))
    query = query.join_from(items, trials).join(sets).order_by(items.c.round, items.c.rank)
    rows = tx.execute(query if number is None else query.where(items.c.round == number))
    return [QueueItem(**row._asdict()) for row in rows]


def mark_items_sent(tx: Transaction, tokens: Iterable[str]) -> None:
    for chunk in iter_chunks(tokens):
        tx.execute(update(items).where(items.c.token.in_(chunk)).values(sent=True))

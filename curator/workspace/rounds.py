"""Opening and ending rounds."""

from __future__ import annotations

from typing import TYPE_CHECKING, Unpack

from curator import rounds
from curator.rounds.queue import list_queue_entries, write_queue
from curator.workspace.base import Location, Names, WorkspaceBase, to_list, to_path
from curator.workspace.round_options import RoundOptions, split_round_options

if TYPE_CHECKING:
    from curator.rounds.close import EndRoundResult
    from curator.rounds.queue import QueueEntry
    from curator.rounds.waves import SelectResult


class RoundsMethods(WorkspaceBase):
    def select(self, budget: int, *, push: bool = True, **options: Unpack[RoundOptions]) -> SelectResult:
        """Open a round, draw its heatmaps, and send it to Label Studio if a server is configured.

        Args:
            budget: The number of distinct pool trials to queue.
            push: Send the round to Label Studio, if a server is configured.
            options: See `RoundOptions`.

        Returns:
            The round's number, size and settings, and what was sent.
        """
        settings, arguments = split_round_options(**options)
        return rounds.select.select_round(
            self._context.with_settings(selection=settings), budget, push=push, **arguments
        )

    def queue(self, round: int | None = None, *, output: Location | None = None) -> list[QueueEntry]:
        """List a round's trials.

        Args:
            round: Its number. Default: the latest.
            output: A table to write them to, with each file's path, channel and time span.

        Returns:
            Each trial, most useful first, with its status and with the model, strategy, seed and filters that chose it.
        """
        self._context.check_overwrite(to_path(output))
        entries = list_queue_entries(self._context, round)
        if path := to_path(output):
            write_queue(path, entries)
        return entries

    def close_round(self, round: int | None = None) -> EndRoundResult:
        """Finish a round early: its tasks stop, and its unanswered trials can be picked again.

        Args:
            round: Its number. The latest by default.

        Returns:
            The round, its new state and the number of trials freed.
        """
        return rounds.close.end_round(self._context, round, "closed")

    def cancel_round(self, round: int | None = None) -> EndRoundResult:
        """Cancel a round: its tasks stop, and its unanswered trials can be picked again. Labels given are kept.

        Args:
            round: Its number. The latest by default.

        Returns:
            The round, its new state and the number of trials freed.
        """
        return rounds.close.end_round(self._context, round, "cancelled")

    def second_opinion(self, trials: Names = (), *, heatmaps: bool = True, push: bool = True) -> SelectResult:
        """Open a round that asks one more annotator about each trial, someone who has not heard it.

        Args:
            trials: Their names. Every doubtful trial by default.
            heatmaps: Draw heatmaps for them.
            push: Send them to Label Studio, if one is set up.

        Returns:
            The new round, and how its delivery went.
        """
        context = self._context.with_settings(selection={"votes": 1})
        return rounds.second_opinion.open_second_opinion_round(context, to_list(trials), heatmaps=heatmaps, push=push)

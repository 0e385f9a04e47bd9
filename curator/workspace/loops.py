"""Alternating selection and training."""

from __future__ import annotations

from typing import TYPE_CHECKING, Unpack

from curator import loops
from curator.workspace.base import Location, Names, WorkspaceBase, to_list, to_path
from curator.workspace.round_options import RoundOptions, split_round_options

if TYPE_CHECKING:
    from curator.loops.simulate import SimulationResult
    from curator.loops.watch import WatchResult


class LoopsMethods(WorkspaceBase):
    def watch(
        self,
        budget: int | None = None,
        *,
        wave: int | None = None,
        interval: float = 10.0,
        once: bool = False,
        until_plateau: bool = False,
        **options: Unpack[RoundOptions],
    ) -> WatchResult:
        """Refit while people label, and pick each wave with the newest model.

        Args:
            budget: Distinct pool trials in all. Without one, resume the current watch, or take over the open
                round from `select` and replace its unanswered tail as answers come.
            wave: Answers between refits.
            interval: Seconds between polls for new labels.
            once: Take one step and return.
            until_plateau: Stop picking once more labels bring no measurable gain.
            options: See `RoundOptions`. A resumed round keeps its value for each one that is omitted.

        Returns:
            The round's progress, and the active model.
        """
        settings, arguments = split_round_options(**options)
        arguments |= {"interval": interval, "once": once, "until_plateau": until_plateau}
        return loops.watch.watch_round(self._context, budget, options=settings | {"wave": wave}, **arguments)

    def simulate(
        self,
        truth: Location | None = None,
        *,
        answers: Location | None = None,
        votes: int = 1,
        strategies: Names = (),
        rounds: int = 5,
        budget: int = 100,
        seeds: int = 5,
        noise: float = 0.0,
        set: Names = (),
        model: str | None = None,
        extend: bool = True,
        output: Location | None = None,
        bonafide_is: int | None = None,
    ) -> SimulationResult:
        """Learning curves with simulated annotators. Rounds, labels and models are left alone.

        Args:
            truth: The pool's true labels, which only the simulated annotators read.
            answers: Instead of `truth`, a table of recorded votes (`trial`, `annotator`, `label`) to replay.
            votes: Answers asked for each trial, each from another annotator.
            strategies: By default the configured one. Random always runs too.
            rounds: In each run.
            budget: Answers in each round.
            seeds: Runs of each strategy, paired by seed.
            noise: With `truth`, the fraction of answers that are wrong.
            set: The labelled sets to measure on; by default test, or else dev. The curves are for the first.
            model: The model to start from; by default the one that the active model descends from.
            extend: Continue the random strategy to four times the answers, to show how many it would need.
            output: The figure, a PNG; by default reports/simulation.png.
            bonafide_is: Which of 0 and 1 means bona fide, where labels are numbers.

        Returns:
            Each strategy's EER by round, with intervals and its paired difference from random.
        """
        return loops.simulate.simulate_rounds(
            self._context,
            truth=to_path(truth),
            answers=to_path(answers),
            strategies=to_list(strategies),
            rounds=rounds,
            budget=budget,
            votes=votes,
            seeds=seeds,
            noise=noise,
            sets=to_list(set),
            model=model,
            extend=extend,
            figure=to_path(output),
            bonafide_is=bonafide_is,
        )

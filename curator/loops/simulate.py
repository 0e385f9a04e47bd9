"""`simulate`: learning curves from the real selection, consensus, training and adoption, with simulated annotators."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

import numpy as np

from curator import limits, selection
from curator.context import Context
from curator.errors import CuratorError
from curator.figures.learning_curves import draw_learning_curves
from curator.files import write_file
from curator.inference.pool import PoolIndex
from curator.inference.stored_models import load_stored_model, score_labelled_trials
from curator.labels.splits import TrainingData, has_both_classes, load_training_data, resolve_evaluation_sets
from curator.labels.state import LabelState
from curator.learners.adoption import train_and_validate_candidate
from curator.learners.baselines import BaselineModels
from curator.loops import simulated_annotators
from curator.loops.simulated_annotators import SimulatedAnnotators
from curator.manifests.labels import read_keys
from curator.manifests.tables import check_output_path
from curator.metrics.detection import compute_eer
from curator.metrics.intervals import Interval, compute_mean_interval
from curator.models.base import Countermeasure
from curator.progress import create_progress_bar, format_count, log_info, suppress_duplicate_logs
from curator.rounds.filters import PoolFilters
from curator.rounds.picks import SelectedTrial, select_trials
from curator.rounds.scope import build_scope
from curator.rounds.waves import build_queue_items, get_taken_classes
from curator.store import lineage
from curator.types import BONAFIDE, Annotation, Floats, Round, Trial


@dataclass(frozen=True)
class SimulationRun:
    """One strategy and seed. Each list has an entry for the initial model, then one for each round."""

    seed: int
    eer: dict[str, list[float]]
    """By set name."""
    picks: list[list[str]]


@dataclass(frozen=True)
class LearningCurve:
    """EERs on the first set, as fractions, with 95 % intervals over seeds."""

    eer: list[float]
    intervals: list[Interval]
    against_random: float | None
    """The EER minus that of the `random` strategy with the same seed, averaged over the rounds."""
    against_random_interval: Interval | None
    last_against_random_interval: Interval | None
    """The same for the last round only."""
    labels_random_needs: int | None
    """To reach this strategy's last EER. None if it did not within `SimulationResult.random_ran_to`."""
    runs: list[SimulationRun]


@dataclass(frozen=True)
class SimulationResult:
    model: str
    set: str
    labels: list[int]
    """The cumulative number of answers: 0, then after each round."""
    votes: int
    """The number of answers requested for each trial."""
    noise: float
    strategies: dict[str, LearningCurve]
    random_ran_to: int
    figure: Path


class Simulator:
    """Runs the loop in memory. `context` must come from `use_temporary_cache`, which holds the candidates' outputs."""

    def __init__(
        self,
        context: Context,
        annotators: SimulatedAnnotators,
        index: PoolIndex,
        *,
        model: str | None,
        sets: Sequence[str],
    ) -> None:
        self._context, self._annotators, self._index = context, annotators, index
        groups = [resolve_evaluation_sets(context, [name]) for name in sets] or [resolve_evaluation_sets(context, [])]
        with context.db.read() as tx:
            self.sets = {", ".join(s.name for s in group): context.catalog.list_in_sets(tx, group) for group in groups}
            ancestry = lineage.get_ancestry(tx, lineage.find_model(tx, model).name)
        # Default to the oldest ancestor: the active model may have trained on the labels that will be requested.
        oldest = [record for record in ancestry if not record.is_removed][-1]
        self.record, self._initial_model = load_stored_model(context, model or oldest.name)
        data = load_training_data(context)
        self._base_data = TrainingData(data.base, [], data.unknown, data.validation)

    def _compute_eer(self, model: Countermeasure, set_name: str) -> float:
        scores, classes = score_labelled_trials(self._context, model, self.sets[set_name])
        return compute_eer(scores[classes == BONAFIDE], scores[classes != BONAFIDE])

    def _annotate_round(self, labels: LabelState, round_: Round, selected: list[SelectedTrial]) -> LabelState:
        """Return `labels` plus `round_`, its queue items and their simulated annotations."""
        items, votes = build_queue_items(labels, round_, round_.model, selected), round_.settings["votes"]
        annotations = [
            Annotation(
                item.trial, name, label, round_.opened_at, origin=item.token + name, content_key=item.content_key
            )
            for item in items
            for name, label in self._annotators.draw_answers(item.content_key, votes=votes, seed=round_.seed)
        ]
        return replace(
            labels,
            history=labels.history + annotations,
            rounds={**labels.rounds, round_.number: round_},
            items=labels.items + items,
        )

    def run_strategy(self, strategy: str, budgets: Sequence[int], *, votes: int, seed: int) -> SimulationRun:
        context, name = self._context.with_settings(selection={"strategy": strategy}), self.record.name
        assert context.temporary_cache_directory
        checkpoint = context.temporary_cache_directory / "training.pt"
        scope = build_scope(context, self._index, PoolFilters())
        models, data = BaselineModels.from_single_model(name, self._initial_model), self._base_data
        labels, trials = LabelState([], {}, [], certainty=context.config.labels.certainty), list[Trial]()
        run = SimulationRun(seed, {key: [self._compute_eer(self._initial_model, key)] for key in self.sets}, [[]])
        for number, budget in enumerate(budgets, 1):
            model, taken = models.active.model, get_taken_classes(labels)
            training_trials = None if model is self._initial_model else [*data.base, *data.annotated]
            plan = select_trials(context, name, model, scope, taken, budget // votes, seed, training_trials)
            round_ = Round.create(f"model {number}", budget // votes, seed, {"strategy": strategy, "votes": votes})
            labels = self._annotate_round(labels, replace(round_, number=number), plan.selected_trials)
            new_trials = [selected.trial for selected in plan.selected_trials]
            trials += new_trials
            data = self._base_data.with_consensus_labels(trials, labels)
            if new_trials and data.annotated and has_both_classes([*data.base, *data.annotated]):
                models = train_and_validate_candidate(
                    context, models, data, self._index, seed=seed, checkpoint=checkpoint, ancestor_name=name
                ).baseline_models
                checkpoint.unlink(missing_ok=True)
            run.picks.append([trial.name for trial in new_trials])
            for set_name, eers in run.eer.items():
                eers.append(self._compute_eer(models.active.model, set_name))
        for directory in context.temporary_cache_directory.iterdir():
            shutil.rmtree(directory)
        return run


def _load_annotators(
    context: Context, truth: Path | None, answers: Path | None, noise: float, votes: int, bonafide_is: int | None
) -> tuple[SimulatedAnnotators, PoolIndex]:
    """Return the annotators, and the part of the pool for which they have answers."""
    if (path := answers or truth) is None:
        raise CuratorError("Give the pool's true labels with --truth FILE, or recorded votes with --answers FILE.")
    if answers and noise:
        raise CuratorError(f"--noise {noise} applies only to --truth. Recorded answers are replayed unchanged.")
    if answers and truth:
        log_info(f"The annotators' answers come from {answers}, so {truth} is not read.")
    keys = read_keys(path, bonafide_is)
    keys.counts.log_summary(path)
    table = simulated_annotators.group_answers_by_content_key(context, keys)
    pool = PoolIndex.read(context)
    rows = pool.find_rows(table)
    covered = pool.select_rows(np.sort(rows[rows >= 0]))
    if not len(covered.trial_keys):
        raise CuratorError(f"No trial in {path} is in the pool. Add its audio first, with `curator add`.")
    if unlabelled_count := len(pool.trial_keys) - len(covered.trial_keys):
        log_info(f"Leaving out {format_count(unlabelled_count, 'pool trial')} that {path} does not label.")
    if not answers:
        if any(len({answer.label for answer in recorded}) > 1 for recorded in table.values()):
            raise CuratorError(f"{path} gives one trial several labels. Replay votes with --answers, not --truth.")
        return simulated_annotators.LabelNoiseAnnotators(table, noise), covered
    if votes > (max_votes := max(map(len, table.values()))):
        raise CuratorError(f"No trial in {path} has more than {format_count(max_votes, 'vote')}. Lower --votes.")
    if count := sum(len(recorded) < votes for recorded in table.values()):
        log_info(f"{path} has fewer than {votes} votes for {format_count(count, 'trial')}, which still cost {votes}.")
    return simulated_annotators.ReplayAnnotators(table), covered


def simulate_rounds(
    context: Context,
    *,
    truth: Path | None,
    answers: Path | None,
    strategies: Sequence[str],
    rounds: int,
    budget: int,
    votes: int,
    seeds: int,
    noise: float,
    sets: Sequence[str],
    model: str | None,
    extend: bool,
    figure: Path | None,
    bonafide_is: int | None,
) -> SimulationResult:
    check_output_path(figure, ".png")
    context.check_overwrite(figure)
    limits.check_budget(budget)
    if rounds < 1 or seeds < 1:
        raise CuratorError(f"--rounds is {rounds} and --seeds is {seeds}; expected at least 1 for each.")
    if not 0 <= noise <= 1:
        raise CuratorError(f"--noise is {noise}; expected a probability between 0 and 1.")
    if not 1 <= votes <= budget:
        raise CuratorError(f"--votes is {votes}; expected between 1 and --budget ({budget}), which counts answers.")
    runs = {name: list[SimulationRun]() for name in [*(strategies or [context.config.selection.strategy]), "random"]}
    for name in runs:
        selection.STRATEGIES[name]  # an unknown name fails before any audio is scored
    annotators, index = _load_annotators(context, truth, answers, noise, votes, bonafide_is)
    budgets, max_answers = [budget - budget % votes] * rounds, votes * len(index.trial_keys)
    extra_budgets = [sum(budgets) * factor for factor in (1, 2) if extend and sum(budgets) * factor < max_answers]
    with (
        context.use_temporary_cache() as temporary_context,
        suppress_duplicate_logs(),
        create_progress_bar("Simulating", len(runs) * seeds, "run") as progress,
    ):
        simulator = Simulator(temporary_context, annotators, index, model=model, sets=sets)
        for seed in range(seeds):
            for name in runs:
                run_budgets = budgets + extra_budgets if name == "random" else budgets
                runs[name].append(simulator.run_strategy(name, run_budgets, votes=votes, seed=seed))
                progress.update()

    first_set = next(iter(simulator.sets))
    answer_counts = [min(max_answers, count) for count in accumulate(budgets + extra_budgets, initial=0)]
    curves = {name: _build_curve(name, runs, first_set, answer_counts, rounds) for name in runs}
    figure, counts = (figure or context.root / "reports" / "simulation.png").absolute(), answer_counts[: rounds + 1]
    lines = {name: (curve.eer, curve.intervals) for name, curve in curves.items()}
    axis_label = f"EER on {first_set} (%), simulated annotators"
    write_file(figure, draw_learning_curves([count // votes for count in counts], lines, axis_label))
    return SimulationResult(simulator.record.name, first_set, counts, votes, noise, curves, answer_counts[-1], figure)


def _build_curve(
    strategy: str, runs: dict[str, list[SimulationRun]], set_name: str, answer_counts: list[int], round_count: int
) -> LearningCurve:
    eers = np.array([run.eer[set_name][: round_count + 1] for run in runs[strategy]])
    mean_eers, intervals = eers.mean(0), [compute_mean_interval(column) for column in eers.T]
    if strategy == "random":
        return LearningCurve(mean_eers.tolist(), intervals, None, None, None, None, runs[strategy])
    random_eers = np.array([run.eer[set_name] for run in runs["random"]])
    differences = (eers - random_eers[:, : round_count + 1])[:, 1:]
    return LearningCurve(
        eer=mean_eers.tolist(),
        intervals=intervals,
        against_random=float(differences.mean()),
        against_random_interval=compute_mean_interval(differences.mean(1)),
        last_against_random_interval=compute_mean_interval(differences[:, -1]),
        labels_random_needs=interpolate_label_count(answer_counts, random_eers.mean(0), mean_eers[-1]),
        runs=runs[strategy],
    )


def interpolate_label_count(label_counts: Sequence[int], eers: Floats, target: float) -> int | None:
    """Return the label count at which `eers` first falls to `target`, by linear interpolation, or None."""
    if not (eers <= target).any():
        return None
    end = int((eers <= target).argmax())
    return round(np.interp(target, eers[[end, end - 1]], [label_counts[end], label_counts[end - 1]])) if end else 0

"""The adoption test for a model that was trained elsewhere."""

from curator.context import Context
from curator.labels.splits import load_training_data
from curator.learners import validation_sets
from curator.learners.baselines import ComparedModel, read_baseline_models
from curator.learners.gain import dump_comparisons
from curator.metrics.adoption import decide_adoption
from curator.store import catalog, lineage
from curator.store.lineage import ModelDetails

_POOL_SAMPLE_SIZE = 1000  # trials that represent the pool in the importance weights; limits scoring time


def validate_imported_model(context: Context, candidate: ComparedModel, *, adopt: bool) -> ModelDetails:
    """Compare `candidate` with the baseline models on the labels that it has not seen, and return its details."""
    with context.db.read() as tx:
        has_active_model = lineage.get_active_name(tx) is not None
        pool = context.catalog.get_by_id(tx, catalog.sample_pool_ids(tx, _POOL_SAMPLE_SIZE))
    models = read_baseline_models(context) if has_active_model else None
    baselines, data = models.baselines if models else [], load_training_data(context)
    unseen = validation_sets.limit_validation_labels(data.withhold_trials(candidate.training_labels))
    excluded_keys = {trial.content_key for trial in data.pool_trials}.union(candidate.training_labels)
    unlabelled = [trial for trial in pool if trial.content_key not in excluded_keys]
    label_sets = validation_sets.build_held_out_sets(data) + validation_sets.build_pool_label_sets(unseen, unlabelled)
    sets = [
        validation_sets.score_validation_set(
            context, labelled, candidate.compute_held_out_scores(context, labelled.trials), baselines, pool=pool
        )
        for labelled in label_sets
    ]
    names, tolerance = [baseline.name for baseline in baselines], context.config.training.base_tolerance
    decision = decide_adoption(sets, names, base_tolerance=tolerance)
    best = candidate.name
    if models:
        change = decision.changes.get(models.best.name)
        is_best = (change is None or change.estimate <= 0) if decision.adopted else adopt
        best = candidate.name if is_best else models.best.name
    comparisons = dump_comparisons(decision.comparisons)
    return {"adopted": decision.adopted, "reason": decision.reason, "comparisons": comparisons, "best": best}

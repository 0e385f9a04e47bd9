"""The two posters' experiments at the size of the reference data: LA is known, and the field corpus unknown.

python -m benchmarks.posters [confidence] [attention]
"""

from typing import Any

import numpy as np
import pandas as pd
import soundfile
from sklearn.covariance import LedoitWolf

from benchmarks.data import (
    CHECKPOINT,
    FIELD,
    LA,
    LA_DEV,
    LA_EVAL,
    LA_TRAIN,
    WORK,
    create_empty_workspace,
    get_or_measure,
    print_table,
)
from benchmarks.timing import run_benchmarks
from curator import Workspace, config
from curator.confidence import ESTIMATORS
from curator.inference import stored_models
from curator.inference.outputs import score_trials
from curator.metrics.detection import compute_auroc
from curator.store import catalog

SEED_COUNT = 2  # Training runs per preset. Resource limit.
# The published recipe takes 400 steps an epoch. On 109 clips it would take two, so batches are smaller.
SMALL_DATA_TRAINING = {"epochs": 30, "batch_size": 16, "learning_rate": 1e-3, "decay_epochs": 10}
OPUS_LEVEL = 0.9  # re-encoding the field clips at this level gives their size to about 1 %


def create_poster_workspace() -> Workspace:
    """Encode the LA clips with Opus, like the field clips, so that the codec is not a shortcut."""
    audio, workspace = WORK / "la-opus", create_empty_workspace("posters", "lcnn")
    audio.mkdir(exist_ok=True)
    for path in (LA / "flac").iterdir():
        if not (opus_path := audio / f"{path.stem}.opus").exists():
            soundfile.write(opus_path, *soundfile.read(path), "OPUS", format="OGG", compression_level=OPUS_LEVEL)
    workspace.add(LA_TRAIN, "train", audio_root=audio)
    workspace.add(LA_DEV, "dev", audio_root=audio)
    workspace.add(LA_EVAL, "test", name="known", audio_root=audio)
    workspace.add(FIELD / "test.csv", "test", name="unknown", unknown=True)
    pd.read_csv(FIELD / "pool.csv").head(300).to_csv(WORK / "supplement.csv", index=False)
    workspace.add(WORK / "supplement.csv", "train", name="supplement", unknown=True, audio_root=FIELD)
    return workspace


def measure_mahalanobis_baseline(workspace: Workspace, *known_sets: str) -> dict[str, float]:
    """Return the AUROCs of one Ledoit-Wolf Gaussian on the training clips' standardised hidden activations."""
    context, model = workspace._context, stored_models.load_stored_model(workspace._context)[1]

    def load_layers(*names: str) -> tuple[np.ndarray, np.ndarray]:
        with context.db.read() as tx:
            trials = context.catalog.list_in_sets(tx, [catalog.find_sets(tx, name)[0] for name in names])
        return score_trials(context, model, trials)[0].richest[:], np.array([t.label == "bonafide" for t in trials])

    (train, _), (known, _), (unknown, is_bonafide) = (
        load_layers("train"),
        load_layers(*known_sets),
        load_layers("unknown"),
    )
    std = train.std(0) + 1e-6
    gaussian = LedoitWolf().fit(train / std)
    known_scores, unknown_scores = (-gaussian.mahalanobis(rows / std) for rows in (known, unknown))
    return {
        "auroc": compute_auroc(known_scores, unknown_scores),
        "auroc_bonafide": compute_auroc(known_scores, unknown_scores[is_bonafide]),
    }


def confidence() -> None:
    workspace = create_poster_workspace()

    def run_released() -> Any:
        workspace.import_model(CHECKPOINT)
        return [workspace.compare_estimators(output=WORK / "estimators.png")], measure_mahalanobis_baseline(
            workspace, "known"
        )

    def run_released_with_dev() -> Any:
        workspace.import_model(CHECKPOINT)
        comparison = workspace.compare_estimators(
            ["dev", "known", "unknown"], estimators=["max-prob", "mahalanobis", "novelty"]
        )
        return [comparison], measure_mahalanobis_baseline(workspace, "dev", "known")

    def run_trained(preset: str) -> Any:
        recipe = config.read_preset(preset)
        margin = {"energy_margin": recipe.training.energy_margin}
        configured = workspace.using(model=recipe.model.model_dump(), training=SMALL_DATA_TRAINING | margin)
        return [configured.compare_estimators(model=configured.train(seed=seed).model) for seed in range(SEED_COUNT)]

    results = {}
    results["released"], baseline = get_or_measure("poster-released", run_released)
    results["released, LA dev + eval"], dev_baseline = get_or_measure("poster-released-with-dev", run_released_with_dev)
    for preset in ("lcnn", "lcnn-am", "lcnn-branch", "lcnn-am-branch", "lcnn-energy"):
        results[preset] = get_or_measure(f"poster-{preset}", lambda: run_trained(preset))

    def format_mean(runs: list[Any], estimator: str, measure: str) -> str:
        values = [run["estimators"].get(estimator, {}).get(measure) for run in runs]
        return "-" if None in values else f"{np.mean(values):.2f}"

    names = ESTIMATORS.names()
    for measure in ("auroc", "auroc_bonafide", "fpr_at_95_tpr", "coverage", "eer_after_abstention"):
        print_table(
            [measure, *names],
            [[name, *(format_mean(runs, n, measure) for n in names)] for name, runs in results.items()],
        )
    print("EER:", {name: round(float(np.mean([run["eer"] for run in runs])), 3) for name, runs in results.items()})
    print("Mahalanobis on the released model's middle layers:", baseline, "and with LA dev:", dev_baseline, "\n")


def attention() -> None:
    def run_preset(preset: str) -> list[float]:
        workspace = create_empty_workspace("posters", preset or "lcnn")
        workspace.add(LA_TRAIN, "train")
        workspace.add(LA_DEV, "test")
        if preset:
            workspace.using(training={"epochs": 12, "batch_size": 8}).train()
        else:
            workspace.import_model(CHECKPOINT)
        groups = workspace.explain_set("test", clips=1, output=WORK / "explanations").groups.values()
        return [workspace.evaluate().eer, *np.mean([[group.speech_share, group.speech_time] for group in groups], 0)]

    rows = [
        [
            preset or "released LCNN",
            *(
                f"{100 * fraction:.0f} %"
                for fraction in get_or_measure(f"attention-{preset}", lambda: run_preset(preset))
            ),
        ]
        for preset in ("", "res-tssdnet-1d", "res-tssdnet-2d", "pc-darts")
    ]
    print_table(["Model", "LA dev EER", "Evidence in speech", "Time in speech"], rows)


if __name__ == "__main__":
    run_benchmarks([confidence, attention])

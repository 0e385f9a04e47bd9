"""Adoption, thresholds and held-out evaluation, with a table of precomputed outputs as the model."""

import shutil
from unittest import mock

import numpy as np
import pytest

from curator import CuratorError, Workspace, load_model
from curator.inference import thresholds
from curator.inference.stored_models import load_stored_model
from curator.learners import validation_sets
from curator.learners.probe import learner as probe_learner
from curator.learners.probe import rows as probe_rows
from curator.learners.probe.kernel import KernelTable
from curator.manifests.tables import write_table
from curator.metrics.detection import compute_balanced_threshold, compute_eer
from curator.store import schema
from kit.sounds import make_noise, submit_labels, write_audio

POOL, DEV = [f"p{n}" for n in range(240)], [f"d{n}" for n in range(60)]
IS_BONAFIDE = np.arange(len(POOL + DEV)) % 2 == 1
TRUTH = dict(zip(POOL + DEV, np.where(IS_BONAFIDE, "bonafide", "spoof").tolist(), strict=True))
REVERSED = {trial: "spoof" if label == "bonafide" else "bonafide" for trial, label in TRUTH.items()}
RANDOM_LABELS = dict(
    zip(TRUTH, np.random.default_rng(1).choice(["bonafide", "spoof"], len(TRUTH)).tolist(), strict=True)
)


@pytest.fixture(scope="module")
def audio_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("audio")
    for seed, trial in enumerate(TRUTH):
        write_audio(directory / trial[0] / f"{trial}.wav", make_noise(0.3, seed, 0.1))
    workspace = Workspace.init(directory / "workspace", "probe-offline", probe={"augment": False})
    workspace.add(directory / "p")
    return directory


@pytest.fixture
def toy_workspace(audio_directory, tmp_path):
    return Workspace(shutil.copytree(audio_directory / "workspace", tmp_path / "workspace"))


def add_labelled_set(workspace, audio_directory, trials, role, **options):
    rows = [(trial, audio_directory / trial[0] / f"{trial}.wav", TRUTH[trial]) for trial in trials]
    write_table(workspace.root / f"{trials[0]}.csv", ("trial", "path", "label"), rows)
    workspace.add(workspace.root / f"{trials[0]}.csv", role, **options)


def import_toy_model(workspace, *, score_gap=0.6, feature_gap=2.0, scale=1, offset=0, count=None, **options):
    """The classes lie twice each gap apart, in unit noise: 0.6 is 27 % EER, and 2 is 2 %."""
    rng, signs = np.random.default_rng(0), 2 * IS_BONAFIDE - 1
    scores = scale * (score_gap * signs + rng.standard_normal(len(signs))) + offset
    features = rng.standard_normal((len(signs), 4)) + feature_gap * signs[:, None] / 2
    np.savez(workspace.root / "cm.npz", trial=list(TRUTH)[:count], scores=scores[:count], embeddings=features[:count])
    workspace.import_model(workspace.root / "cm.npz", **options)
    return workspace


def compute_pool_eer(workspace, model=None):
    scores = workspace.score("pool", model=model).table.set_index("filename")["cm-score"][POOL].to_numpy()
    return compute_eer(scores[IS_BONAFIDE[: len(POOL)]], scores[~IS_BONAFIDE[: len(POOL)]])


def test_true_labels_from_a_file_lead_to_adoption_without_dev(toy_workspace):
    submit_labels(import_toy_model(toy_workspace), TRUTH, POOL[:100])
    result = toy_workspace.retrain()
    assert (result.adopted, result.labels, result.comparisons[0].set) == (True, 100, "pool labels")
    assert compute_pool_eer(toy_workspace) < 0.06 < 0.2 < compute_pool_eer(toy_workspace, "cm")
    assert (toy_workspace.status().gain.answer, toy_workspace.status().still_paying) == ("worth another round", True)


@pytest.mark.parametrize("dev", [0, 10])
@pytest.mark.parametrize(("labels", "expected_reason"), [(REVERSED, "contradict"), (RANDOM_LABELS, "random")])
def test_bad_labels_are_rejected_unless_adoption_is_forced(
    toy_workspace, audio_directory, cli, dev, labels, expected_reason
):
    if dev:
        add_labelled_set(toy_workspace, audio_directory, DEV[:dev], "dev")
    submit_labels(import_toy_model(toy_workspace), labels, POOL[:160])
    result, status = cli(toy_workspace, "retrain", "--json").json, toy_workspace.status()
    assert (result["adopted"], status.model, status.gain.answer) == (False, "cm", "labels are not helping")
    assert expected_reason in result["reason"]
    assert cli(toy_workspace, "retrain", "--adopt", "--json").json["adopted"]
    assert toy_workspace.status().model == result["model"]


@pytest.mark.parametrize("labels", [REVERSED, RANDOM_LABELS])
def test_a_bad_batch_is_detected_after_good_ones(toy_workspace, labels):
    submit_labels(import_toy_model(toy_workspace), TRUTH, POOL[:120])
    assert toy_workspace.retrain(name="good").adopted
    submit_labels(toy_workspace, labels, POOL[120:180])
    assert not toy_workspace.retrain().adopted


def test_picks_at_the_threshold_do_not_favour_a_worse_candidate(toy_workspace):
    import_toy_model(toy_workspace, score_gap=1.7, feature_gap=0.9).select(
        60, strategy="lowest-confidence", heatmaps=False
    )
    submit_labels(toy_workspace, TRUTH)
    result = toy_workspace.retrain()
    assert compute_pool_eer(toy_workspace, result.model) > compute_pool_eer(toy_workspace, "cm") + 0.05
    assert not result.adopted


def test_missing_dev_outputs_are_logged(toy_workspace, audio_directory, cli):
    add_labelled_set(toy_workspace, audio_directory, DEV, "dev")
    submit_labels(import_toy_model(toy_workspace, count=len(POOL)), REVERSED, POOL[:60])
    outcome = cli(toy_workspace, "retrain", "--json")
    assert "no score for 60 of the 60 trials in dev" in outcome.err
    assert not outcome.json["adopted"]


def test_the_random_sample_trains_and_measures_with_held_out_scores(toy_workspace, cli):
    assert "--trusted" in import_toy_model(toy_workspace).status().next
    toy_workspace.select(100, audit=0.6, heatmaps=False)
    submit_labels(toy_workspace, TRUTH)
    assert toy_workspace.retrain().labels == 100
    result = toy_workspace.evaluate()
    assert (result.set, result.bonafide + result.spoof, result.trained_on) == ("random sample", 60, 0)
    assert "Listeners gave 60" in result.notes[0]
    before, after = cli(toy_workspace, "model", "list", "--json").json
    assert (before["trials"], after["trials"], after["eer"]) == (60, 60, result.eer)
    assert after["eer"] < before["eer"] - 0.1
    on_all_labels = toy_workspace.status().rounds[0].comparison
    assert on_all_labels.after < on_all_labels.before / 2


def test_cross_fitted_scores_do_not_leak_their_labels(toy_workspace):
    """With as many features as labels, a head fits even random labels perfectly."""
    rng = np.random.default_rng(0)
    np.savez(
        toy_workspace.root / "cm.npz", trial=POOL, scores=rng.normal(size=240), embeddings=rng.normal(size=(240, 300))
    )
    toy_workspace.import_model(toy_workspace.root / "cm.npz")
    toy_workspace.select(120, audit=1, heatmaps=False)
    submit_labels(toy_workspace, RANDOM_LABELS, trusted=True)
    toy_workspace.retrain(adopt=True)
    assert toy_workspace.evaluate().eer > 0.35


@pytest.mark.parametrize("labels", ["before", "after", "never", "given"])
def test_scores_from_0_to_100_get_a_threshold(toy_workspace, audio_directory, tmp_path, labels):
    if labels == "before":
        add_labelled_set(toy_workspace, audio_directory, DEV, "dev")
    elif labels == "after":
        add_labelled_set(toy_workspace, audio_directory, DEV, "test")
    import_toy_model(toy_workspace, score_gap=5, scale=5, offset=50, threshold=47.0 if labels == "given" else None)
    if labels == "after":
        add_labelled_set(toy_workspace, audio_directory, DEV, "dev")
    toy_workspace.select(40, strategy="lowest-confidence", audit=0.5, heatmaps=False)
    submit_labels(toy_workspace, TRUTH)
    assert toy_workspace.status().rounds[0].audit.error == 0
    assert all(25 < entry.score < 75 for entry in toy_workspace.queue() if entry.kind == "pick")
    exported = load_model(toy_workspace.export_model(output=tmp_path / "cm.safetensors"))
    assert exported.threshold == pytest.approx(47 if labels == "given" else 50, abs=0 if labels == "given" else 6)


def test_reject_real_sets_the_operating_point(toy_workspace, audio_directory, cli):
    add_labelled_set(toy_workspace, audio_directory, DEV, "dev")
    point = cli(import_toy_model(toy_workspace), "evaluate", "--reject-real", 0.1, "--json").json["reject_real"]
    scores = toy_workspace.score("dev").table.set_index("filename")["cm-score"][DEV].to_numpy()
    assert point["real_rejected"] == np.mean(scores[1::2] <= point["threshold"]) == 0.1
    assert point["spoofs_accepted"] == np.mean(scores[::2] > point["threshold"])
    assert "between 0 and 1" in cli(toy_workspace, "evaluate", "--reject-real", 5).err


def test_calibration_is_never_measured_on_the_trials_that_fitted_it(toy_workspace, audio_directory):
    add_labelled_set(toy_workspace, audio_directory, DEV, "dev")
    add_labelled_set(toy_workspace, audio_directory, POOL[:120], "test")
    on_test, on_dev = (
        import_toy_model(toy_workspace, score_gap=1, scale=30, offset=200).evaluate(),
        toy_workspace.evaluate("dev"),
    )
    assert (on_test.calibrated_on, on_test.cllr) == ("dev", pytest.approx(0.52, abs=0.12))  # that of true ratios
    ratios = toy_workspace.score("dev", calibrated=True).table.set_index("filename")["cm-score"][DEV].to_numpy()
    in_sample_cllr = (np.logaddexp(0, -ratios[1::2]).mean() + np.logaddexp(0, ratios[::2]).mean()) / (2 * np.log(2))
    assert in_sample_cllr + 0.005 < on_dev.cllr < 1


def test_evaluate_reports_training_overlap_and_unreadable_trials(toy_workspace, audio_directory, tmp_path, cli):
    submit_labels(import_toy_model(toy_workspace), TRUTH, POOL[:100])
    toy_workspace.retrain()
    for trial in POOL[80:120]:
        destination = tmp_path / "p" / f"{trial}.wav"
        destination.parent.mkdir(exist_ok=True)
        shutil.copy(audio_directory / "p" / destination.name, destination)
    add_labelled_set(toy_workspace, tmp_path, POOL[80:120], "test", confirm=True)
    (tmp_path / "p" / "p119.wav").unlink()
    result = toy_workspace.evaluate()
    assert (result.trained_on, result.left_out) == (20, 1)
    assert all(note in cli(toy_workspace, "evaluate").out for note in result.notes) and len(result.notes) == 2


def test_the_loop_starts_without_a_model_or_a_train_set(tmp_path):
    workspace = Workspace.init(tmp_path / "workspace", "probe-offline", probe={"augment": False})
    for seed in range(24):
        noise = make_noise(0.3, seed, 0.1)
        write_audio(tmp_path / "pool" / f"p{seed}.wav", noise if seed % 2 else noise * (np.arange(len(noise)) % 80 < 8))
    workspace.add(tmp_path / "pool")
    assert workspace.select(12, heatmaps=False).model == "probe-0"
    submit_labels(workspace, TRUTH, [entry.trial for entry in workspace.queue()])
    scores = workspace.score("pool", model=workspace.retrain().model).table.set_index("filename")["cm-score"]
    assert scores[POOL[1:24:2]].min() > 0 > scores[POOL[:24:2]].max()


def test_a_probe_records_its_held_out_rejection_rate(toy_workspace):
    submit_labels(import_toy_model(toy_workspace), TRUTH, POOL[:100])
    toy_workspace.retrain()
    details = load_stored_model(toy_workspace._context)[0].details
    threshold = details["threshold"]
    assert (threshold["value"], threshold["source"]) == (0, "held-out bona fide")
    assert threshold["low"] < threshold["rejected"] < 0.06
    assert threshold["rejected"] < threshold["high"]
    assert threshold["recordings"] == pytest.approx(120, abs=20)
    assert details["spoof_prior"] == pytest.approx(0.5, abs=0.1)


def test_a_threshold_is_refitted_when_labels_change_but_their_counts_do_not(toy_workspace, audio_directory):
    add_labelled_set(toy_workspace, audio_directory, DEV, "dev")
    context = toy_workspace._context
    before = thresholds._read_data_version(context.db)
    with context.db.write() as tx:
        for trial in DEV[:2]:
            tx.execute(schema.trials.update().where(schema.trials.c.name == trial).values(label=REVERSED[trial]))
    assert thresholds._read_data_version(context.db) != before


def test_removing_a_model_keeps_its_children(toy_workspace, cli):
    submit_labels(import_toy_model(toy_workspace), TRUTH, POOL[:100])
    toy_workspace.retrain(name="child")
    with pytest.raises(CuratorError, match="active model"):
        toy_workspace.remove_model("child")
    assert cli(toy_workspace, "model", "remove", "cm", "--yes").code == 0
    assert (
        [path.stem for path in (toy_workspace.root / "models").iterdir()]
        == [model.name for model in toy_workspace.models()]
        == ["child"]
    )
    submit_labels(toy_workspace, TRUTH, POOL[100:140])
    assert toy_workspace.retrain().labels == 140


def test_a_multi_part_fit_uses_each_label_once(toy_workspace, monkeypatch):
    monkeypatch.setattr(probe_learner, "_LABELS_PER_FIT", 40)
    submit_labels(import_toy_model(toy_workspace), TRUTH, POOL[:100])
    with mock.patch.object(probe_learner, "_fit_part", wraps=probe_learner._fit_part) as fit_part:
        result = toy_workspace.retrain()
    parts = [[trial.id for trial in call.args[3].labelled] for call in fit_part.call_args_list[:3]]
    assert list(map(len, parts)) == [34, 33, 33]
    assert len(set().union(*parts)) == result.labels == 100
    assert result.adopted
    assert compute_pool_eer(toy_workspace) < 0.06


def test_truncating_the_kernel_table_does_not_change_the_scores(toy_workspace, tmp_path, monkeypatch):
    monkeypatch.setattr(probe_rows, "_POOL_SAMPLE_SIZE", 60)
    monkeypatch.setattr(probe_learner, "_LABELS_PER_FIT", 40)
    submit_labels(import_toy_model(toy_workspace), TRUTH, POOL[:100])
    copy = Workspace(shutil.copytree(toy_workspace.root, tmp_path / "copy"))
    expected = toy_workspace.score("pool", model=toy_workspace.retrain().model).table["cm-score"]
    monkeypatch.setattr(probe_rows, "_MAX_TABLE_ROWS", 100)
    with mock.patch.object(KernelTable, "truncate", autospec=True, side_effect=KernelTable.truncate) as truncate:
        name = copy.retrain().model
    assert truncate.called
    np.testing.assert_allclose(copy.score("pool", model=name).table["cm-score"], expected, atol=1e-2)


def test_the_threshold_is_fitted_to_a_capped_sample_of_dev(toy_workspace, audio_directory, monkeypatch):
    monkeypatch.setattr(thresholds, "_MAX_DEV_TRIALS_PER_CLASS", 8)
    add_labelled_set(toy_workspace, audio_directory, DEV, "dev")
    with mock.patch.object(thresholds, "compute_balanced_threshold", wraps=compute_balanced_threshold) as fit:
        import_toy_model(toy_workspace, score_gap=5, scale=5, offset=50)
    bonafide, spoof, _ = fit.call_args.args
    assert (len(bonafide), len(spoof)) == (8, 8)
    assert spoof.max() <= toy_workspace.models()[0].details["threshold"]["value"] < bonafide.min()
    result = toy_workspace.evaluate("dev")
    assert result.bonafide + result.spoof == len(DEV)


def test_validation_labels_are_capped_but_all_labels_train(toy_workspace, monkeypatch):
    monkeypatch.setattr(validation_sets, "_MAX_TRIALS_PER_LABEL_KIND", 70)
    submit_labels(import_toy_model(toy_workspace), TRUTH, POOL[:100])
    result = toy_workspace.retrain()
    assert (result.labels, result.comparisons[0].trials) == (100, 70)


def test_a_model_that_cannot_be_fine_tuned_gets_a_cross_fitted_probe(toy_workspace):
    submit_labels(import_toy_model(toy_workspace), TRUTH, POOL[:100])
    result = toy_workspace.using(model={"learner": "network"}).retrain()
    assert (result.adopted, result.comparisons[0].set) == (True, "pool labels")
    assert toy_workspace.models()[-1].kind == "probe"

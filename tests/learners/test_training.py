import math
import shutil

import numpy as np
import pytest
import torch

from curator import CuratorError, Workspace, load_model, read_audio
from curator.config import list_packaged_configs
from curator.labels.splits import load_training_data
from curator.learners import LEARNERS, CandidateModel, Learner
from curator.learners.network import loop
from curator.learners.network.losses import Objective, compute_branch_losses, compute_energy_margin_loss
from curator.learners.network.recipes import create_network
from curator.models.base import compute_score
from curator.store import lineage
from kit.sounds import submit_labels


def test_energy_margin_formula():
    logits = torch.tensor([[20.0, -99], [30, -99], [10, -99], [0, -99]])
    assert compute_energy_margin_loss(logits, torch.tensor([True, True, False, False])) == pytest.approx(25 / 2 + 9 / 2)


def test_additive_margin_is_subtracted_from_the_true_class():
    loss = Objective(18.0, 0)({"logits": torch.tensor([[1.0, 19.0]])}, torch.ones(1), torch.ones(1))
    assert loss == pytest.approx(math.log(2))


def test_a_hint_interpolates_the_target_and_adds_a_confidence_loss():
    truth, is_hinted = torch.tensor([[0.0, 1], [0, 1]]), torch.tensor([True, False])
    task_loss, confidence_loss = compute_branch_losses(torch.zeros(2, 2), torch.zeros(2), truth, is_hinted)
    assert (task_loss, confidence_loss) == pytest.approx(((math.log(4 / 3) + math.log(2)) / 2, math.log(2) / 2))


@pytest.mark.parametrize(("confidence", "factor"), [(9.0, 1 / 1.01), (-9.0, 1 / 0.99)])
def test_the_confidence_loss_weight_tracks_the_budget(confidence, factor):
    torch.manual_seed(0)
    objective, outputs = Objective(0, 0), {"logits": torch.zeros(40, 2), "branch": torch.full((40,), confidence)}
    objective(outputs, torch.arange(40.0) % 2, torch.ones(40))
    assert objective.hint_price == pytest.approx(0.1 * factor)


def compute_class_gap(model, waves):
    """Return the mean score of the first four clips minus the others'. Batch statistics replace the running ones."""
    for part in model.modules():
        part.train(isinstance(part, torch.nn.modules.batchnorm._BatchNorm))
    with torch.no_grad():
        scores = compute_score(model(torch.from_numpy(np.stack([np.resize(wave, 32_000) for wave in waves]))))
    return float(scores[:4].mean() - scores[4:].mean())


@pytest.mark.parametrize("preset", [name for name in list_packaged_configs() if not name.startswith("probe")])
def test_each_preset_trains_scores_selects_and_explains(tmp_path, shared, corpus, preset):
    protocol = (shared / "asvspoof2019" / "ASVspoof2019.LA.cm.train.trn.txt").read_text().splitlines()
    rows = [row for label in ("bonafide", "spoof") for row in [row for row in protocol if row.endswith(label)][:4]]
    (tmp_path / "protocol.txt").write_text("\n".join(rows))
    workspace = Workspace.init(tmp_path / "workspace", preset, training={"epochs": 1}, explain={"steps": 2})
    workspace.add(tmp_path / "protocol.txt", "train", audio_root=shared / "asvspoof2019")
    for path in sorted((corpus / "pool").iterdir())[:3]:
        workspace.add(path)
    workspace.add(next((corpus / "dev").iterdir()), "train", name="elsewhere", unknown=True)
    trained = load_model(workspace._context.get_model_path(workspace.train().model))
    waves = [read_audio(str(next((shared / "asvspoof2019").rglob(f"{row.split()[1]}.flac")))) for row in rows]
    assert compute_class_gap(trained, waves) > compute_class_gap(create_network(workspace.config.model, 0), waves)
    assert workspace.score("pool").table["cm-score"].nunique() == 3
    workspace.select(1)
    assert workspace.queue()[0].heatmap.exists()


def test_training_learns_its_base_set(template):
    assert template.evaluate("train").eer < 0.1


def test_energy_margin_training_separates_known_from_unknown(tmp_path, corpus):
    workspace = Workspace.init(tmp_path, "lcnn-energy", training={"epochs": 8, "batch_size": 16, "learning_rate": 3e-3})
    workspace.add(corpus / "train.csv", "train")
    workspace.add(corpus / "dev.csv", "train", name="elsewhere", unknown=True)
    workspace.train()
    assert workspace.compare_estimators(["train", "elsewhere"], estimators="energy").estimators["energy"].auroc > 0.9


def test_training_is_seeded_and_resumes_from_its_checkpoint(workspace, tmp_path, monkeypatch):
    workspace, train_epoch = workspace.using(training={"epochs": 3}), loop._train_epoch
    copy = Workspace(shutil.copytree(workspace.root, tmp_path / "twin")).using(training={"epochs": 3})
    workspace.train(name="second")
    started_epochs = []

    def interrupt_third_epoch(*arguments):
        started_epochs.append(arguments[4])
        if len(started_epochs) == 3:
            raise KeyboardInterrupt
        train_epoch(*arguments)

    monkeypatch.setattr(loop, "_train_epoch", interrupt_third_epoch)
    with pytest.raises(KeyboardInterrupt):
        copy.train(name="second")
    copy.train(name="second")
    assert started_epochs == [0, 1, 2, 2]
    assert len({load_model(item.root / "models" / "second.safetensors").fingerprint for item in (workspace, copy)}) == 1


def label_round(workspace, truth, budget=60):
    workspace.select(budget, heatmaps=False)
    submit_labels(workspace, truth)
    return workspace


def test_retraining_improves_records_its_lineage_and_does_not_modify_the_parent(workspace, truth, cli):
    before = (workspace.root / "models" / "first.safetensors").read_bytes()
    result = cli(label_round(workspace, truth), "retrain", "--json").json
    dev = result["comparisons"][0]
    assert (result["parent"], result["adopted"], result["labels"], dev["set"]) == ("first", True, 60, "dev")
    assert dev["after"] == workspace.evaluate().eer < dev["before"]
    assert (workspace.root / "models" / "first.safetensors").read_bytes() == before
    data = load_training_data(workspace._context)
    with workspace._context.db.read() as tx:
        recorded = lineage.get_training_labels(tx, result["model"])
    assert recorded == {trial.content_key: (trial.label, 1) for trial in data.base + data.annotated}
    assert not recorded.keys() & {trial.content_key for trials in data.validation.values() for trial in trials}
    assert not workspace.retrain().trained
    cli(workspace, "model", "use", "first")
    assert [(item["name"], item["active"]) for item in cli(workspace, "model", "list", "--json").json] == [
        ("first", True),
        (result["model"], False),
    ]


def test_a_worse_candidate_is_stored_but_not_adopted(workspace, truth):
    assert label_round(workspace, truth).retrain(name="good").adopted
    submit_labels(workspace, {trial: "spoof" if label == "bonafide" else "bonafide" for trial, label in truth.items()})
    result = workspace.retrain(name="bad")
    assert (result.adopted, result.comparisons[0].worse, workspace.status().model) == (False, True, "good")


def test_the_network_learner_fine_tunes_a_copy(workspace, truth):
    result = label_round(workspace, truth).using(model={"learner": "network"}).retrain()
    assert [item.kind for item in workspace.models()] == ["lcnn", "lcnn"]
    dev = result.comparisons[0]
    assert (dev.set, dev.before) == ("dev", workspace.evaluate(model="first").eer)
    assert dev.after < dev.before - 0.05
    assert result.comparisons[1].set == "held-out base"
    assert result.comparisons[1].after <= 0.2


def test_weight_interpolation_does_not_compound(workspace, truth):
    training = {"retrain_steps": 2, "self_training": False}
    network_workspace = label_round(workspace, truth).using(model={"learner": "network"}, training=training)
    workspace.use_model(network_workspace.retrain(name="child").model)
    network_workspace.using(training={"retrain_learning_rate": 1e-12}).retrain(name="grandchild")
    first, child, grandchild = (
        load_model(workspace._context.get_model_path(name)).head.weight.detach()
        for name in ("first", "child", "grandchild")
    )
    assert (child - first).abs().max() > 1e-4
    assert torch.allclose(grandchild, child, atol=1e-6)


def test_restoring_missing_audio_causes_retraining(workspace_with_model, corpus, truth, tmp_path):
    pool = shutil.copytree(corpus / "pool", tmp_path / "pool")
    workspace_with_model.add(pool)
    paths = sorted(pool.iterdir())[::3]
    submit_labels(workspace_with_model, truth, [path.stem for path in paths])
    for path in paths[:10]:
        path.rename(path.with_suffix(".away"))
    assert workspace_with_model.retrain().labels == len(paths) - 10
    for path in paths[:10]:
        path.with_suffix(".away").rename(path)
    result = workspace_with_model.retrain()
    assert (result.trained, result.labels) == (True, len(paths))


class ScaledHeadLearner(Learner):
    """Doubles the scores of an LCNN, which leaves its EER unchanged."""

    def train_candidate(self, context, job):
        model = job.parent.make_trainable_copy().eval().requires_grad_(False)
        for parameter in model.head.parameters():
            parameter *= 2
        return CandidateModel(model, f"a scaled {job.ancestor_name}, seed {job.seed}.", [])


def test_a_registered_learner_is_selected_by_the_config(workspace, truth, monkeypatch):
    label_round(workspace, truth, 20)
    with pytest.raises(CuratorError, match=r"'scaled'.*probe, network, distillation"):
        workspace.using(model={"learner": "scaled"}).retrain()
    monkeypatch.setattr(LEARNERS, "_parts", dict(LEARNERS._parts))
    LEARNERS.register("scaled", ScaledHeadLearner)
    result = workspace.using(model={"learner": "scaled"}).retrain(seed=7)
    assert (result.parent, result.description) == ("first", "a scaled first, seed 7.")
    assert result.comparisons[0].after == result.comparisons[0].before
    before, after = (workspace.score("dev", model=name).table["cm-score"] for name in ("first", result.model))
    np.testing.assert_allclose(after, 2 * before, atol=1e-2)


def test_the_distillation_learner_retrains_into_a_student(workspace, truth):
    label_round(workspace, truth, 20)
    result = workspace.using(model={"learner": "distillation"}, training={"compress_steps": 20}).retrain()
    assert ([model.kind for model in workspace.models()], result.labels) == (["lcnn", "student"], 20)
    assert result.comparisons[0].after == workspace.evaluate(model=result.model).eer


def test_retraining_needs_labels(workspace):
    with pytest.raises(CuratorError, match="no new labels"):
        workspace.retrain()


def test_evaluation_is_calibrated_on_dev_and_broken_down_by_any_column(workspace, corpus, cli):
    workspace.add(corpus / "pool.csv", "test")
    result = cli(workspace, "evaluate", "--by", "Speaker", "--json").json
    assert (result["set"], result["calibrated"], set(result["breakdown"]["speaker"])) == (
        "test",
        True,
        {"june", "carlo"},
    )


def test_the_encoder_probe_is_a_full_cm(workspace_with_model, corpus, truth, tmp_path):
    workspace = workspace_with_model.using(probe={"encoder": "facebook/wav2vec2-base-960h"}, explain={"steps": 8})
    for path in sorted((corpus / "pool").iterdir())[:16]:
        workspace.add(path)
    result = label_round(workspace, truth, 12).retrain(adopt=True)
    assert "2 layers of facebook/wav2vec2-base-960h" in result.description
    scores = workspace.score().table.set_index("filename")["cm-score"]
    assert all((scores[entry.trial] > 0) == (entry.label == "bonafide") for entry in workspace.queue())
    trial, exported = (
        workspace.queue()[0].trial,
        load_model(workspace.export_model(output=tmp_path / "probe.safetensors")),
    )
    logits = exported.infer([read_audio(str(corpus / "pool" / f"{trial}.flac"))])["logits"][0]
    assert logits[1] - logits[0] == pytest.approx(scores[trial], abs=0.05)
    (explained,) = workspace.explain(trial)
    assert explained.score == pytest.approx(scores[trial], abs=0.2)
    assert np.load(explained.arrays)["values"].any()

"""Importing a model that trained on an export, and accounting for models. Score tables serve as the models."""

import shutil

import numpy as np
import pandas as pd
import pytest

from curator import CuratorError, Workspace
from kit.sounds import make_call, make_noise, submit_labels, write_audio

POOL, BASE = [f"p{number}" for number in range(160)], [f"b{number}" for number in range(20)]
TRUTH = {trial: ["spoof", "bonafide"][index % 2] for index, trial in enumerate(POOL + BASE)}
SIGNS = pd.Series({trial: 1.0 if label == "bonafide" else -1.0 for trial, label in TRUTH.items()})
LABELLED = POOL[:150]


def make_scores(gap, seed=0):
    return gap * SIGNS + np.random.default_rng(seed).standard_normal(len(SIGNS))


def write_scores(workspace, name, scores):
    features = np.random.default_rng(1).standard_normal((len(scores), 4))
    features += SIGNS.reindex(scores.index, fill_value=0).to_numpy()[:, None]
    np.savez(workspace.root / f"{name}.npz", trial=list(scores.index), scores=scores.to_numpy(), embeddings=features)
    return workspace.root / f"{name}.npz"


def import_scores(workspace, name, scores, **options):
    return workspace.import_model(write_scores(workspace, name, scores), **options)


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    """A pool with 150 labels and a weak model, 'cm'. The base clips are not added."""
    directory = tmp_path_factory.mktemp("accounting")
    for seed, trial in enumerate(TRUTH):
        write_audio(directory / trial[0] / f"{trial}.wav", make_noise(0.3, seed, 0.1))
    workspace = Workspace.init(directory / "workspace", "probe-offline", probe={"augment": False})
    workspace.add(directory / "p")
    import_scores(workspace, "cm", make_scores(0.4), threshold=0)
    submit_labels(workspace, TRUTH, LABELLED, annotator="ann")
    return directory


@pytest.fixture
def labelled(source_directory, tmp_path):
    return Workspace(shutil.copytree(source_directory / "workspace", tmp_path / "workspace"))


@pytest.fixture
def with_base(labelled, source_directory):
    paths = [source_directory / "b" / f"{trial}.wav" for trial in BASE]
    labelled.add(pd.DataFrame({"trial": BASE, "path": paths, "label": list(map(TRUTH.get, BASE))}), "train")
    return labelled


def read_export(workspace, name="out.csv", **options):
    result = workspace.export(workspace.root / name, **options)
    return result, pd.read_csv(result.path, index_col="trial")


def memorize_train_split(table):
    """Return scores that are perfect on the train split, and mostly wrong elsewhere."""
    scores = make_scores(-0.3, seed=2)
    train = table.index[table.split == "train"]
    scores[train] = 10 * SIGNS[train]
    return scores


def test_a_better_model_is_adopted_on_the_validation_split(labelled, cli):
    export, table = read_export(labelled)
    source = write_scores(labelled, "tuned", make_scores(4))
    output = cli(labelled, "model", "import", source, "--parent", "cm", "--trained-on", export.path).out
    assert "The active model is 'tuned'" in output and "pool labels" in output
    card = labelled.show_model()
    assert (card.parent, card.data_version, card.status) == ("cm", export.version, "adopted")
    assert [(row["set"], row["trials"], row["after"]) for row in card.validation] == [("pool labels", 30, 0)]
    assert set(read_export(labelled, "again.csv", model="tuned")[1].index) == set(table.index[table.split == "train"])
    assert labelled.import_model(source, parent="cm", trained_on=export.version).name == "tuned"
    with pytest.raises(CuratorError, match="another parent or training data"):
        labelled.import_model(source, trained_on="none")


def test_a_model_that_memorized_the_export_is_not_adopted_unless_overruled(labelled, cli):
    export, table = read_export(labelled)
    model = import_scores(labelled, "tuned", memorize_train_split(table), parent="cm", trained_on=export.path)
    assert (model.active, model.status) == (False, "not adopted")
    assert "although it failed validation" in cli(labelled, "model", "use", "tuned").out
    labelled.use_model("cm")
    assert "activated despite failing validation" in cli(labelled, "model", "list").out


def test_every_exported_training_trial_is_seen_by_default(labelled):
    table = read_export(labelled)[1]
    model = import_scores(labelled, "tuned", memorize_train_split(table))
    assert model.active and "without --trained-on" in model.notes[0]
    old, new = labelled.models(compare=True)
    assert (old.trials, new.trials) == (30, 30) and new.eer > 0.4
    with pytest.raises(CuratorError, match="imported without --trained-on"):
        labelled.export(labelled.root / "tuned.csv", model="tuned")
    independent = import_scores(labelled, "independent", make_scores(4), trained_on="none")
    assert independent.active and independent.details["comparisons"][0]["trials"] == 30


def test_too_few_held_out_trials_give_no_eer(labelled, cli):
    import_scores(labelled, "tuned", memorize_train_split(read_export(labelled, validation=0.03)[1]))
    assert [model.eer is None for model in labelled.models(compare=True)] == [False, True]


@pytest.mark.parametrize(("option", "message"), [("parent", "no model 'nothing'"), ("trained_on", "is not an export")])
def test_an_unknown_parent_or_export_imports_nothing(labelled, option, message):
    with pytest.raises(CuratorError, match=message):
        import_scores(labelled, "tuned", make_scores(4), **{option: "nothing"})
    assert len(labelled.models()) == 1


def test_a_model_that_forgot_the_base_set_is_imported_with_that_fact(with_base, cli):
    scores = make_scores(4)
    scores[BASE] *= -1
    model = import_scores(with_base, "forgetful", scores)
    assert model.active and "100% of train pairs" in model.notes[0]
    assert "100% of train pairs" in cli(with_base, "model", "show").out
    assert len(with_base.score("pool").table) == len(POOL)


def test_a_reversed_model_is_refused_unless_its_polarity_is_trusted(labelled):
    with pytest.raises(CuratorError, match=r"looks reversed.*100% of pool pairs.*--trust-polarity"):
        import_scores(labelled, "reversed", make_scores(-4))
    assert (
        "--trust-polarity was given"
        in import_scores(labelled, "reversed", make_scores(-4), trust_polarity=True).notes[0]
    )


def test_a_models_training_data_and_card_survive_label_changes(with_base, cli):
    import_scores(with_base, "full", make_scores(0.4))  # unlike 'cm', it has rows for the base set
    with_base.retrain(name="probe", seed=3, adopt=True)
    result, table = read_export(with_base, model="probe")
    assert dict(table.label[LABELLED]) == {trial: TRUTH[trial] for trial in LABELLED}
    assert set(table.index[table.known]) <= set(BASE) and table.known.any() and table.weight.notna().all()
    before = [path.read_bytes() for path in (result.path, result.card, result.manifest)]
    submit_labels(with_base, {"p0": "bonafide", "p159": "bonafide"}, ["p0", "p159"], annotator="expert", trusted=True)
    read_export(with_base, model="probe")
    assert [path.read_bytes() for path in (result.path, result.card, result.manifest)] == before
    card = cli(with_base, "model", "show", "probe", "-o", with_base.root / "card.md", "--json").json
    assert (card["parent"], card["seed"], card["data_version"]) == ("full", 3, result.version)
    assert card["training_rows"]["pool, spoof, listeners"] == 75
    assert "The current consensus differs from 1 of its labels." in card["notes"]
    assert all(
        text in (with_base.root / "card.md").read_text() for text in (result.version, card["reason"], "probe.augment")
    )


def test_an_unused_better_model_is_named(labelled, cli):
    assert labelled.retrain(name="probe").adopted
    assert "'probe' measured better and is not in use" in cli(labelled, "model", "use", "cm").out
    assert "'probe' is better than the active model" in cli(labelled, "model", "list").out
    assert labelled.use_model("probe").notes == []
    labelled.label(labelled.root / "answers.csv", annotator="ann", undo=True)
    assert labelled.use_model("probe").notes == ["It rests on 150 withdrawn labels."]
    assert labelled.use_model("cm").notes == []


def test_removing_a_model_asks_first(labelled, cli):
    import_scores(labelled, "second", make_scores(1))
    with pytest.raises(CuratorError, match=r"deletes the model 'cm' permanently. Nothing was changed"):
        labelled.remove_model("cm")
    assert (labelled.root / "models" / "cm.safetensors").exists()
    assert cli(labelled, "model", "remove", "cm", "--yes").code == 0
    assert [model.name for model in labelled.models()] == ["second"]


def test_a_diff_lists_fixed_broken_and_unlabelled_trials(labelled, cli):
    old, new = SIGNS.copy(), SIGNS.copy()
    old[POOL[:9]] *= -1
    new[["p9", "p155"]] *= -1
    import_scores(labelled, "old", old, threshold=0)
    import_scores(labelled, "new", new + 5, threshold=5)
    diff = cli(labelled, "model", "diff", "old", "new", "-o", labelled.root / "diff.csv", "--json").json
    outcomes = dict(pd.read_csv(labelled.root / "diff.csv")[["trial", "outcome"]].values)
    assert outcomes == dict.fromkeys(POOL[:9], "fixed") | {"p9": "broken", "p155": "unlabelled"}
    assert [(g["value"], g["total"], g["fixed"], g["broken"], g["unlabelled"]) for g in diff["groups"]] == [
        (None, 160, 9, 1, 1),
        ("bonafide", 75, 4, 1, 0),
        ("spoof", 75, 5, 0, 0),
    ]
    assert diff["groups"][0]["p_value"] == pytest.approx(2 * 11 / 2**10)
    assert "9 fixed, 1 broken of 150" in cli(labelled, "model", "diff", "old", "new").out


def test_a_diff_tests_only_held_out_trials(labelled):
    export, table = read_export(labelled)
    import_scores(labelled, "tuned", memorize_train_split(table), trained_on=export.path, threshold=0)
    total = labelled.diff_models("cm", "tuned").groups[0]
    assert total.fixed > total.broken and total.held_out == 30 and total.held_out_fixed < total.held_out_broken


def test_calls_are_diffed_and_seen_as_a_whole(empty_workspace, tmp_path):
    for index, name in enumerate(("real", "fake")):
        write_audio(tmp_path / "calls" / f"{name}.wav", make_call(range(5 * index, 5 * index + 5), pause=6))
    empty_workspace.add(tmp_path / "calls")
    segments = empty_workspace.trials().query("recording == 'real'").trial.tolist()
    submit_labels(empty_workspace, {"fake": "spoof", segments[0]: "bonafide"}, ["fake", segments[0]], trusted=True)
    import_scores(empty_workspace, "old", pd.Series({"real": 1.0, "fake": 2.0}), threshold=0)
    export = empty_workspace.export(tmp_path / "out.csv")
    import_scores(empty_workspace, "new", pd.Series({"real": -1.0, "fake": -2.0}), threshold=0, trained_on=export.path)
    changes = empty_workspace.diff_models("old", "new").changes
    assert {c.trial: c.outcome for c in changes if c.level == "call"} == {"fake": "fixed", "real": "unlabelled"}
    assert [(c.trial, c.outcome) for c in changes if c.level == "trial" and c.label] == [(segments[0], "broken")]
    assert all(change.trained_on for change in changes)
    table = read_export(empty_workspace, model="new")[1]
    assert dict(table.bag) == {segments[0]: False, "fake": True}

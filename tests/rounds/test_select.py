import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.distance import pdist
from sklearn.linear_model import Ridge

from curator import CuratorError
from curator.inference.outputs import score_trial_keys
from curator.inference.pool import PoolIndex
from curator.inference.stored_models import load_stored_model
from curator.metrics.scaling import compute_damped_std
from curator.rounds import early_wave, initial_design, shortlist
from curator.selection import STRATEGIES
from curator.selection.frontier import select_frontier
from kit.sounds import load_speech, submit_labels, write_audio, write_clips


def list_queued_trials(workspace, number=None):
    return [entry.trial for entry in workspace.queue(number)]


def test_round_records_settings_and_queue_has_documented_keys(workspace, cli):
    options = ("--budget", 3, "--strategy", "lowest-confidence", "--estimator", "energy", "--seed", 7)
    result = cli(workspace, "select", *options, "--json").json
    assert (result["round"], result["model"], result["seed"], result["settings"]["estimator"]) == (
        1,
        "first",
        7,
        "energy",
    )
    entries, scores = cli(workspace, "queue", "--json").json, workspace.score().table.set_index("filename")["cm-score"]
    assert [(e["rank"], e["kind"], e["status"]) for e in entries] == [(n, "pick", "pending") for n in (1, 2, 3)]
    assert [e["confidence"] for e in entries] == sorted(e["confidence"] for e in entries)
    for entry in entries:
        assert entry["score"] == pytest.approx(scores[entry["trial"]])
        assert entry["reason"] and Path(entry["heatmap"]).read_bytes().startswith(b"\x89PNG")


def test_labelled_pending_held_out_and_duplicate_trials_are_excluded(workspace, corpus, truth, tmp_path, cli):
    workspace.select(10, heatmaps=False)
    first = list_queued_trials(workspace)
    submit_labels(workspace, truth, first[:5])
    for name in ("dev", "train", "pool"):
        shutil.copytree(corpus / name, tmp_path / "copies" / name)
    workspace.add(tmp_path / "copies", name="copies")
    assert "Only 90 pool trials left of the 500" in cli(workspace, "select", "--budget", 500, "--no-heatmaps").err
    assert sorted(first + list_queued_trials(workspace)) == sorted(path.stem for path in (corpus / "pool").iterdir())
    with pytest.raises(CuratorError, match="No pool trial is left"):
        workspace.select(1)


def test_segments_of_test_recordings_are_excluded(workspace_with_model, tmp_path):
    write_clips(tmp_path, ["call.wav", "other.wav"])
    (tmp_path / "test.csv").write_text("path,start,end,label\ncall.wav,0,0.9,spoof\n")
    (tmp_path / "pool.csv").write_text("path,start,end\ncall.wav,0.9,1.8\nother.wav,,\n")
    workspace_with_model.add(tmp_path / "test.csv", "test")
    workspace_with_model.add(tmp_path / "pool.csv")
    workspace_with_model.select(5, heatmaps=False)
    assert list_queued_trials(workspace_with_model) == ["other"]


@pytest.mark.parametrize("command", ["close", "cancel"])
def test_ending_round_keeps_labels_and_frees_unanswered_trials(workspace, truth, cli, command):
    workspace.select(6, strategy="lowest-confidence", heatmaps=False)
    first = list_queued_trials(workspace)
    submit_labels(workspace, truth, first[:2])
    assert cli(workspace, "round", command, "--json").json["freed"] == 4
    assert [entry.status for entry in workspace.queue()] == ["labelled"] * 2 + ["freed"] * 4
    workspace.select(4, strategy="lowest-confidence", heatmaps=False)
    assert list_queued_trials(workspace) == first[2:]


def test_gold_items_are_outside_budget_and_audit_items_within_it(workspace, corpus, truth):
    result = workspace.select(20, known=6, audit=0.5, heatmaps=False)
    kinds = {kind: [e.trial for e in workspace.queue() if e.kind == kind] for kind in ("pick", "audit", "known")}
    assert (result.selected, [len(trials) for trials in kinds.values()]) == (20, [10, 10, 6])
    assert all((corpus / "train" / f"{trial}.flac").exists() for trial in kinds["known"])
    submit_labels(workspace, truth)
    errors = [
        (e.score > workspace.models()[0].details["threshold"]["value"]) != (truth[e.trial] == "bonafide")
        for e in workspace.queue()
        if e.kind == "audit"
    ]
    status = workspace.status()
    assert status.rounds[0].audit.error == sum(errors) / 10
    assert (status.annotators[0].known_items, status.annotators[0].accuracy) == (6, 1)
    assert sum(status.labels.values()) == 20


def test_audio_deleted_after_scoring_is_not_queued(workspace_with_model, tmp_path):
    files = write_clips(tmp_path / "in", [f"{n}.wav" for n in range(12)])
    workspace_with_model.add(tmp_path / "in")
    workspace_with_model.score()
    for path in files[2:]:
        path.unlink()
    workspace_with_model.select(2, heatmaps=False)
    assert sorted(list_queued_trials(workspace_with_model)) == ["0", "1"]


def test_non_finite_score_is_not_queued(empty_workspace, tmp_path):
    write_audio(tmp_path / "in" / "silent.wav", 0 * load_speech())
    write_audio(tmp_path / "in" / "spoken.wav", load_speech())
    empty_workspace.add(tmp_path / "in")
    empty_workspace.import_model("kit.toys:NanOnSilence", gives="logits", bonafide_is=1)
    empty_workspace.select(2, heatmaps=False)
    assert list_queued_trials(empty_workspace) == ["spoken"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 0}, "between 1 and 100,000"),
        ({"budget": 100_001}, "between 1 and 100,000"),
        ({"budget": 1, "seed": -1}, "seed"),
        ({"budget": 1, "strategy": "best"}, "Choose from: frontier"),
        ({"budget": 1, "audit": 2}, "selection.audit"),
    ],
)
def test_invalid_options_open_no_round(workspace, options, message):
    with pytest.raises(CuratorError, match=message):
        workspace.select(**options)
    assert workspace.status().rounds == []


@pytest.fixture
def workspace_with_callers(workspace_with_model, corpus, tmp_path):
    """Two pool sets. In 'week', trial n has caller n % 5 and day n % 10 + 1."""
    paths = sorted((corpus / "pool").iterdir())
    rows = "".join(f"{n},{path},c{n % 5},2027-01-{n % 10 + 1:02}\n" for n, path in enumerate(paths[:40]))
    (tmp_path / "week.csv").write_text(f"trial,path,Caller ID,day\n{rows}")
    (tmp_path / "old.csv").write_text("path\n" + "".join(f"{path}\n" for path in paths[30:50]))
    workspace_with_model.add(tmp_path / "old.csv", name="old")
    workspace_with_model.add(tmp_path / "week.csv", name="week")
    return workspace_with_model


@pytest.mark.parametrize("strategy", ["frontier", "lowest-confidence", "random"])
def test_filters_apply_to_picks_and_random_sample(workspace_with_callers, cli, strategy):
    filters = ("--set", "week", "--where", "day >= 2027-01-03", "--max-per", "caller_id=3")
    result = cli(workspace_with_callers, "select", "--budget", 20, "--strategy", strategy, *filters, "--no-heatmaps")
    numbers = list(map(int, list_queued_trials(workspace_with_callers)))
    assert Counter(n % 5 for n in numbers) == dict.fromkeys(range(5), 3)
    assert min(n % 10 + 1 for n in numbers) >= 3
    assert {entry.kind for entry in workspace_with_callers.queue()} == {"pick", "audit"}
    assert "Only 15 pool trials left within the filters" in result.err
    assert "curator watch" in result.out.splitlines()[-1]
    assert (
        f"strategy {strategy}; seed 0; filters: --set week --where 'day >= 2027-01-03'"
        in cli(workspace_with_callers, "queue").out
    )


def test_quota_applies_across_waves(workspace_with_callers):
    workspace_with_callers.watch(10, wave=4, set="week", max_per={"Caller ID": 1}, heatmaps=False, once=True)
    submit_labels(workspace_with_callers, dict.fromkeys(list_queued_trials(workspace_with_callers), "unsure"))
    workspace_with_callers.watch(once=True)
    assert sorted(int(trial) % 5 for trial in list_queued_trials(workspace_with_callers)) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--where", "colour = red"), "no column 'colour'. Its columns are: trial"),
        (("--where", "day > 2030-01-01"), "No pool trial passes"),
        (("--max-per", "day"), "COLUMN=N"),
        (("--max-per", "day=0"), "would pick nothing"),
        (("--set", "month"), "There is no set 'month'"),
    ],
)
def test_invalid_filter_opens_no_round(workspace_with_callers, cli, options, message):
    assert message in cli(workspace_with_callers, "select", "--budget", 5, *options).err
    assert workspace_with_callers.status().rounds == []


def test_shortlist_size_grows_with_cumulative_budget(workspace_with_model, corpus, monkeypatch):
    monkeypatch.setattr(shortlist, "_SCORING_LIMIT", shortlist._ComputeLimit(initial=20, per_pick=2))
    workspace_with_model.add(corpus / "pool")
    rounds = [workspace_with_model.select(5, audit=0, heatmaps=False).settings["considered"] for _ in range(2)]
    assert rounds == [30, 40 - 5]
    assert workspace_with_model.score().computed == 60
    assert workspace_with_model.select(5, audit=0, heatmaps=False).settings["considered"] == 90


def test_proxy_screening_shortlists_trials_near_probe_threshold(workspace, truth, monkeypatch):
    workspace = workspace.using(probe={"excitation": True})
    pool_names = workspace.score("pool").table.filename
    submit_labels(workspace, truth, sorted(pool_names)[::3])
    workspace.retrain(adopt=True)
    context = workspace._context
    probe, keys = load_stored_model(context)[1], PoolIndex.read(context).trial_keys
    margins = score_trial_keys(context, probe, keys)[0].margins

    # Treat the last 50 of the 100 trials as encoded, and allow 20 more: a uniform sample of 10, and 10 screened.
    is_encoded = np.arange(100) >= 50
    monkeypatch.setattr(shortlist, "is_cached", lambda _, source, __: is_encoded | (source is probe.base_network))
    monkeypatch.setattr(shortlist, "_ENCODING_LIMIT", shortlist._ComputeLimit(initial=70, per_pick=0))
    monkeypatch.setattr(shortlist, "_BLOCK_ROWS", 16)

    def compute_new_rows():
        mask = shortlist.compute_shortlist_mask(context, probe, keys, np.ones(100, bool), 0, 1)
        assert mask[is_encoded].all()
        return np.flatnonzero(mask & ~is_encoded).tolist()

    rows = compute_new_rows()
    assert (rows[:10], len(rows)) == (list(range(10)), 20)
    skipped_rows = np.setdiff1d(np.arange(50), rows)
    assert np.abs(margins[rows[10:]]).mean() < np.abs(margins[skipped_rows]).mean()
    predicted = shortlist._predict_margins(context, probe, probe.base_network, keys[is_encoded], keys[:50])
    assert np.abs(predicted[rows[10:]]).max() <= np.abs(predicted[skipped_rows]).min()
    features = score_trial_keys(context, probe.base_network, keys)[0].richest[:].astype(np.float64)
    features /= compute_damped_std(features[is_encoded])
    reference = Ridge(alpha=0.1 * features.shape[1]).fit(features[is_encoded], margins[is_encoded])
    np.testing.assert_allclose(predicted, reference.predict(features[:50]), atol=0.02)

    monkeypatch.setattr(shortlist, "_MAX_SCREENED_ROWS", 15)
    assert max(compute_new_rows()) < 25
    monkeypatch.setattr(shortlist, "_MIN_PROXY_FIT_ROWS", 51)
    assert compute_new_rows() == list(range(20))


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_early_wave_has_heatmaps_before_the_rest_is_selected(workspace, monkeypatch, is_interrupted):
    monkeypatch.setattr(initial_design, "_DESIGN_BUDGETS", range(4, 10))
    monkeypatch.setattr(early_wave, "_BUDGET_FRACTION", 1 / 3)
    observed, errors = [], [KeyboardInterrupt] * is_interrupted

    def record_queue(pool, *arguments):
        observed.append((len(pool), [entry.heatmap is not None for entry in workspace.queue()]))
        if workspace.queue() and errors:
            raise errors.pop()
        return select_frontier(pool, *arguments)

    monkeypatch.setitem(STRATEGIES._parts, "frontier", record_queue)
    if is_interrupted:
        with pytest.raises(KeyboardInterrupt):
            workspace.select(6, known=1)
    result = workspace.select(6, known=1)
    assert observed == [(40, []), *[(98, [True, True])] * (1 + is_interrupted)]
    assert (result.round, result.selected, result.known, result.settings["available"]) == (1, 6, 1, 98)
    assert result.delivery.heatmaps == (5 if is_interrupted else 7)
    assert [entry.wave for entry in workspace.queue()] == [1, 1, 2, 2, 2, 2, 2]
    assert len(set(list_queued_trials(workspace))) == 7


def test_large_first_round_is_selected_on_probe_features(workspace, truth, monkeypatch, caplog):
    monkeypatch.setattr(initial_design, "_DESIGN_BUDGETS", range(20, 30))
    monkeypatch.setattr(initial_design, "_BLOCK_ROWS", 32)
    pools = []

    def record_pool(pool, *arguments):
        pools.append(pool)
        return select_frontier(pool, *arguments)

    def select_features(budget, **probe):
        """Return the features that the strategy receives, for all 100 pool trials."""
        workspace.using(probe=probe).select(budget, heatmaps=False)
        workspace.cancel_round()
        return pools[-1].scores.richest[:]

    monkeypatch.setitem(STRATEGIES._parts, "frontier", record_pool)
    context = workspace._context
    model, keys = load_stored_model(context)[1], PoolIndex.read(context).trial_keys
    model_features = score_trial_keys(context, model, keys)[0].richest[:]
    np.testing.assert_array_equal(select_features(10, excitation=True), model_features)
    np.testing.assert_array_equal(select_features(20), model_features)
    (workspace.root / "no-encoder").mkdir()
    np.testing.assert_array_equal(select_features(20, encoder="no-encoder"), model_features)
    assert "your CM's features alone" in caplog.text

    design_features = select_features(20, excitation=True)
    submit_labels(workspace, truth, list_queued_trials(workspace))
    workspace.using(probe={"excitation": True}).retrain(adopt=True)
    probe_features = score_trial_keys(context, load_stored_model(context)[1], keys)[0].richest[:]
    assert design_features.shape == probe_features.shape
    # The probe estimates its feature scaling from other trials, so compare distances rather than values.
    assert np.corrcoef(pdist(design_features), pdist(probe_features))[0, 1] > 0.9

"""`similar` and `drift` detect an injected audio type, with no false positives."""

import numpy as np
import pytest

from curator.analysis.novel_clusters import find_novel_clusters
from curator.analysis.similarity import SimilaritySpace
from curator.errors import CuratorError
from curator.manifests.tables import write_table
from kit.sounds import load_speech, make_noise, make_tone, submit_labels, write_audio


def make_whistle_clip(index):
    return load_speech(index, "carlo") + sum(make_tone(hertz, 1.8) for hertz in (4500, 5500, 6500, 7500)) / 4


def add_batch(workspace, name, plain, whistles=()):
    waves = {f"{name}-plain{index}": load_speech(index) + make_noise(1.8, index, 0.001) for index in plain}
    waves |= {f"{name}-whistle{index}": make_whistle_clip(index) for index in whistles}
    rows = [
        (write_audio(workspace.root / name / f"{key}.wav", wave), key.rstrip("0123456789"))
        for key, wave in waves.items()
    ]
    write_table(workspace.root / f"{name}.csv", ("path", "line"), rows)
    workspace.add(workspace.root / f"{name}.csv", name=name)


@pytest.fixture
def batch_workspace(empty_workspace):
    empty_workspace = empty_workspace.using(model={"learner": "network"})
    empty_workspace.import_model("kit.toys:Tilt", gives="logits", bonafide_is=1)
    add_batch(empty_workspace, "old", range(0, 72, 3))
    add_batch(empty_workspace, "same", range(1, 72, 3))
    add_batch(empty_workspace, "new", range(2, 72, 3), whistles=range(10))
    return empty_workspace


def test_drift_reports_a_novel_cluster_and_none_in_a_similar_batch(batch_workspace, cli):
    assert not batch_workspace.drift("same").drifted
    result = batch_workspace.drift("new")
    (cluster,) = result.clusters
    assert sum("whistle" in name for name in cluster.trials) >= 9 >= cluster.size - 2
    assert (result.against, cluster.columns) == (["old", "same"], {"line": "new-whistle"})
    assert "whistle" in cli(batch_workspace, "drift", "--set", "new").out
    with pytest.raises(CuratorError, match="set of its own"):
        batch_workspace.drift("old")


def test_similar_accepts_a_trial_or_a_file_and_queues_only_eligible_trials(batch_workspace, cli, tmp_path):
    matched_names = [match.trial for match in batch_workspace.similar("new-whistle0", count=9).matches]
    assert sorted(matched_names) == [f"new-whistle{index}" for index in range(1, 10)]
    assert {match.set for match in batch_workspace.similar("new-whistle0", set="old").matches} == {"old"}

    submit_labels(batch_workspace, {"new-whistle1": "spoof"}, ["new-whistle1"])
    batch_workspace.add(write_audio(tmp_path / "held-out.wav", make_whistle_clip(2) / 2), "test", label="spoof")
    external_file = write_audio(tmp_path / "fooled us.wav", make_whistle_clip(20))
    result = cli(batch_workspace, "similar", external_file, "-n", 30, "--queue", "--no-heatmaps", "--json").json
    queue = batch_workspace.queue()
    assert [entry.trial for entry in queue] == [match["trial"] for match in result["matches"]]
    assert len(queue) == 30 and all("whistle" in entry.trial for entry in queue[:6])
    assert not {"new-whistle1", "new-whistle2"} & {entry.trial for entry in queue}  # One is labelled; the other leaks.
    assert (queue[0].strategy, queue[0].filters) == ("similar", [f"like {external_file}"])


def make_call_features(seed, injected_count=0):
    """Return 1,200 segments of 150 calls in 64 dimensions. Each has its own offset; the first 60 are the batch."""
    rng, recordings = np.random.default_rng(seed), np.arange(1200) // 8
    features = rng.standard_normal((1200, 64)) + 1.5 * rng.standard_normal((150, 64))[recordings]
    features[: 8 * injected_count : 8] += 2.5 * rng.standard_normal(64)
    return SimilaritySpace([features]).project_features([features]), recordings < 60, recordings, np.ones(1200, bool)


def test_a_generator_in_two_percent_of_segments_is_detected_but_new_calls_are_not():
    assert find_novel_clusters(*make_call_features(0)) == []
    (cluster,) = find_novel_clusters(*make_call_features(0, injected_count=10))
    assert len(set(cluster) & set(range(0, 80, 8))) >= 9

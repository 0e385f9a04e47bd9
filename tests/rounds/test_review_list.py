from pathlib import Path

import pandas as pd

from kit.sounds import read_consensus_labels


def test_the_lowest_scores_are_listed_with_paths_and_read_back(workspace, truth, cli, tmp_path):
    scores = workspace.score("pool").table.set_index("filename")["cm-score"].sort_values()
    floor = scores.iloc[2:4].mean()
    workspace.select(5, strategy="lowest-score", where=[f"score > {floor}"], heatmaps=False)
    assert cli(workspace, "queue", "-o", tmp_path / "review.csv").code == 0
    table = pd.read_csv(tmp_path / "review.csv", dtype={"trial": str})
    assert list(table.trial) == list(scores.index[3:8])
    assert [Path(path).stem for path in table.path if Path(path).exists()] == list(table.trial)
    table.assign(label=table.trial.map(truth)).to_csv(tmp_path / "review.csv", index=False)
    workspace.label(tmp_path / "review.csv")
    assert read_consensus_labels(workspace) == {trial: truth[trial] for trial in table.trial}
    result = workspace.label(where=f"score < {floor}", label="spoof")
    assert {change.trial for change in result.changes} == set(scores.index[:3])

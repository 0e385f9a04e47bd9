"""DataFrames as input and as output of the Python API."""

import numpy as np
import pandas as pd

from kit.manifests import read_entries


def test_a_dataframe_with_paths_blanks_and_a_named_index(clip_paths):
    frame = pd.DataFrame({"path": clip_paths, "is_fake": [False, True], "audio_channel": [0, None], "end": [pd.NA, 1]})
    actual = read_entries(frame.set_axis(pd.Index([10, 11], name="id")))
    assert [(entry.name, *entry.span, entry.label) for entry in actual] == [
        ("10", str(clip_paths[0]), 0, 0, None, "bonafide"),
        ("11", str(clip_paths[1]), None, 0, 1, "spoof"),
    ]


def test_trials_and_embeddings_are_dataframes(workspace_with_model, clip_paths):
    workspace_with_model.add(pd.DataFrame({"path": clip_paths, "caller": ["007", None]}))
    workspace_with_model.label(workspace_with_model.trials().assign(label=[None, "fake"]))
    trials = workspace_with_model.trials("pool").fillna({"label": "", "caller": ""})
    assert trials[["trial", "path", "label", "votes", "caller"]].to_numpy().tolist() == [
        ["a", str(clip_paths[0]), "", 0, "007"],
        ["b", str(clip_paths[1]), "spoof", 1, ""],
    ]
    embeddings = workspace_with_model.embeddings()
    assert list(embeddings.index) == ["a", "b"]
    assert not np.allclose(embeddings.loc["a"], embeddings.loc["b"])

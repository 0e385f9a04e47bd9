"""Coverage of the EER interval on real scores, which played no part in setting its constant.

RawGAT-ST's scores on all ASVspoof 2019 LA evaluation trials are the population. A group is one speaker's trials under
one attack, or their bona fide trials. Each run draws groups with replacement, and trials within them.
"""

import os
from pathlib import Path

import numpy as np
import pandas as pd

from curator.metrics.intervals import compute_eer_interval, compute_weighted_eers

SCORES = Path(os.environ.get("CURATOR_SHARED", Path(__file__).resolve().parents[2] / "shared")) / "data" / "scores"
RUN_COUNT = 200


def main() -> None:
    table = pd.read_csv(SCORES / "ASVspoof2019.LA.cm.eval.trl.txt", sep=" ", header=None, index_col=1)
    score_table = pd.read_csv(SCORES / "rawgat_st_mul.txt", sep=r"\s+", header=None, index_col=0)
    scores, classes = score_table.iloc[:, -1][table.index].to_numpy(), (table[4] == "bonafide").to_numpy(int)
    groups = list(table.groupby([0, 3]).indices.values())
    weights = 1 / table.groupby([0, 3])[4].transform("size").to_numpy()
    truth, rng = compute_weighted_eers(scores, classes, weights[None])[0], np.random.default_rng(0)
    by_class = [[rows for rows in groups if classes[rows[0]] == label] for label in (0, 1)]
    print(f"True EER {truth:.2%}\n| Groups of each class | Trials in each | Coverage |")
    for group_count, size in ((5, 30), (20, 20), (200, 1)):
        covered_count = 0
        for _ in range(RUN_COUNT):
            drawn = [members[index] for members in by_class for index in rng.choice(len(members), group_count)]
            rows = np.concatenate([rng.choice(group, size) for group in drawn])
            low, high = compute_eer_interval(scores[rows], classes[rows], np.arange(len(rows)) // size)
            covered_count += low <= truth <= high
        print(f"| {group_count} | {size} | {covered_count / RUN_COUNT:.1%} |", flush=True)


if __name__ == "__main__":
    main()

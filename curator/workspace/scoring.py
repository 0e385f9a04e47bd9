"""Scoring trials."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from curator import evaluation
from curator.workspace.base import Location, WorkspaceBase, to_list, to_path

if TYPE_CHECKING:
    from curator.evaluation.scoring import ScoringResult


class ScoringMethods(WorkspaceBase):
    def score(
        self,
        set: str | None = None,
        *,
        recordings: Location | Sequence[Location] = (),
        model: str | None = None,
        output: Location | None = None,
        by_recording: bool = False,
        timeline: bool = False,
        windows: bool = True,
        rttm: Location | None = None,
        audacity: Location | None = None,
        calibrated: bool = False,
        decide: bool = False,
        reject_real: float | None = None,
    ) -> ScoringResult:
        """Score what is not cached. A higher score is more bona fide.

        Args:
            set: A set or a role. Default: every set.
            recordings: Only these recordings, trials or spans, by id or path. If all are files outside the workspace,
                each gets one row with a decision, and nothing is added.
            model: A model other than the active one.
            output: A table to write.
            by_recording: One row a recording, the lowest score first, with its path and most suspect region.
            timeline: Add each segment's channel, times and most suspect region, and draw the lowest-scoring call.
            windows: For recordings and regions, also score windows within segments, to find partial spoofs.
            rttm: An RTTM file to write the spoofed regions to.
            audacity: A directory to write them to, as one Audacity label track for each spoofed recording.
            calibrated: Give log-likelihood ratios.
            decide: Add `confidence`, and a `decision` of bonafide, spoof or abstain.
            reject_real: Decide at the threshold that rejects this fraction of bona fide speech, not at the model's own.

        Returns:
            Counts, and the scores as a DataFrame in `table`.
        """
        return evaluation.scoring.score_targets(
            self._context,
            set,
            targets=to_list(recordings),
            model_name=model,
            output=to_path(output),
            by_recording=by_recording,
            timeline=timeline,
            windows=windows,
            rttm=to_path(rttm),
            audacity=to_path(audacity),
            calibrated=calibrated,
            decide=decide,
            reject_real=reject_real,
        )

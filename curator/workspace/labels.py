"""Labels from files and from rules."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from curator import labels, rounds
from curator.errors import CuratorError
from curator.workspace.base import Names, WorkspaceBase, to_list

if TYPE_CHECKING:
    from curator.labels.label_import import LabelImportResult
    from curator.manifests import Tabular


class LabelsMethods(WorkspaceBase):
    def label(
        self,
        file: Tabular | None = None,
        *,
        where: Names = (),
        label: str | None = None,
        set: Names = (),
        annotator: str | None = None,
        trusted: bool = False,
        bonafide_is: int | None = None,
        columns: Mapping[str, str] | None = None,
        encoding: str | None = None,
        sample_rate: int | None = None,
        confirm: bool = False,
        dry_run: bool = False,
        undo: bool = False,
    ) -> LabelImportResult:
        """Label pool trials, spans or whole calls, from a file or by rule.

        Args:
            file: A table, a DataFrame or a Label Studio export. Rows name a `trial` or a `path`, with optional
                `audio_channel`, `start` and `end`.
            where: Instead of `file`, conditions that a trial must pass, such as `"audio_channel = 0"`.
            label: The label for the trials that pass `where`: bonafide, spoof or unusable.
            set: The pool sets to which `where` applies. By default all.
            annotator: Who gave the labels, where the table does not say.
            trusted: They come from knowing the audio's origin, so no listener overrides them.
            bonafide_is: Where labels are 0 and 1, the one that means bona fide.
            columns: Columns' names by role, as in `{"label": "Outcome"}`.
            encoding: The text encoding, if it is not UTF-8, UTF-16 or Windows-1252.
            sample_rate: The rate in Hz, if `start` and `end` count samples.
            confirm: Replace differing labels from another file that names no annotator either.
            dry_run: Compute the result, and record nothing.
            undo: Withdraw the labels that this file or rule gave. Those that they replaced count again.

        Returns:
            Counts of annotations, each label that changed, and in a dry run the trials that each row matches.
        """
        if file is None and where and label and bonafide_is is None and not columns:
            return labels.rules.apply_rule(
                self._context,
                to_list(where),
                label,
                to_list(set),
                lambda trials: rounds.scope.score_with_model(self._context, None, trials),
                annotator=annotator,
                trusted=trusted,
                dry_run=dry_run,
                undo=undo,
            )
        if file is None or where or label or set:
            raise CuratorError(
                "Give either a FILE, or a rule: --where EXPR --as LABEL [--set SET]. "
                "--column and --bonafide-is apply only to a file."
            )
        return labels.label_import.import_labels(
            self._context,
            file,
            annotator=annotator,
            trusted=trusted,
            bonafide_is=bonafide_is,
            columns=columns,
            encoding=encoding,
            sample_rate=sample_rate,
            confirm=confirm,
            dry_run=dry_run,
            undo=undo,
        )

"""Exporting the curated data set."""

from __future__ import annotations

from typing import TYPE_CHECKING

from curator import datasets
from curator.workspace.base import Location, Names, WorkspaceBase, to_list, to_path

if TYPE_CHECKING:
    from curator.datasets.export.runner import ExportResult


class ExportMethods(WorkspaceBase):
    def export(
        self,
        output: Location | None = None,
        *,
        format: str | None = None,
        with_base: bool = False,
        model: str | None = None,
        validation: float | None = None,
        group_by: Names = (),
    ) -> ExportResult:
        """Write the curated set with its manifest and data card, or the history of annotations.

        Args:
            output: A directory for a format with audio. A table is written as its extension says: .csv, .tsv,
                .parquet, .jsonl, .json or .xlsx.
            format: `csv` for a table of labelled trials; `asvspoof`, `parquet` or `lhotse` for a data set with audio;
                or `history` for a table of every annotation. By default, `asvspoof` for a .txt and otherwise `csv`.
            with_base: Include the train sets.
            model: Export exactly the data that trained this model, with the labels that it had then.
            validation: The fraction to put in the validation split. By default, 0.2.
            group_by: Columns whose values must not be in both splits, in addition to the recording and the speaker.

        Returns:
            The paths that were written, the version and the row counts.
        """
        return datasets.export.runner.export_dataset(
            self._context,
            to_path(output),
            format,
            with_base=with_base,
            model_name=model,
            validation=validation,
            group_by=to_list(group_by),
        )

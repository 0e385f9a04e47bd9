"""Importing, listing, comparing, activating and exporting models."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from curator import lineage
from curator.manifests.tables import TABLE_SUFFIXES, check_output_path
from curator.types import SAMPLE_RATE
from curator.workspace.base import Location, Names, WorkspaceBase, to_list, to_location, to_path

if TYPE_CHECKING:
    from curator.datasets.confirmation import Confirmation
    from curator.lineage.diff import ModelDiff
    from curator.lineage.model_card import ModelCard
    from curator.lineage.versions import ModelSummary


class LineageMethods(WorkspaceBase):
    def import_model(
        self,
        source: Location,
        *,
        name: str | None = None,
        weights: Location | None = None,
        gives: str | None = None,
        bonafide_is: int | None = None,
        score_by: str | None = None,
        threshold: float | None = None,
        sample_rate: int = SAMPLE_RATE,
        window: int = 0,
        first_window: bool = False,
        trust_code: bool = False,
        trust_polarity: bool = False,
        parent: str | None = None,
        trained_on: Location | None = None,
        adopt: bool = False,
    ) -> ModelSummary:
        """Import a CM and make it active. With `parent` or `trained_on`, it must pass the adoption test first.

        Args:
            source: An NII checkpoint, an exported model, an .onnx file, a table of scores, a Hugging Face directory,
                `hf:NAME[@REVISION]`, or `package.module:factory`.
            name: Its name in the workspace. By default, the source's.
            weights: A state dict for the factory's module.
            gives: Its outputs: `logits`, `log-probabilities`, `probabilities` or `score`.
            bonafide_is: The bona fide column. For one output, 1 if higher means bona fide, else 0.
            score_by: For two outputs: their `difference` (the default), or the `bonafide` one alone.
            threshold: Its operating point: a value of its one output or of its bona fide probability, else a score.
                By default it is fitted from labels.
            sample_rate: The rate that it expects.
            window: Its input length in samples, if that is fixed.
            first_window: Score only a long clip's first window, as many published recipes do.
            trust_code: Let an exported model run the factory that it names.
            trust_polarity: Keep its declared class order even if the labels contradict it.
            parent: The model in this workspace that it was fine-tuned from.
            trained_on: The path or version of the export whose train split it trained on, or `none`. By default it
                is treated as having seen the train split of every export.
            adopt: Activate it even if it fails the adoption test.

        Returns:
            The model's entry in `models()`.
        """
        declaration = {
            "output": gives,
            "bonafide_is": bonafide_is,
            "score_by": score_by,
            "sample_rate": sample_rate,
            "window": window,
            "first_window": first_window or None,
        }
        record = lineage.importing.import_model(
            self._context,
            to_location(source),
            name=name,
            weights=to_path(weights),
            threshold=threshold,
            trust_code=trust_code,
            declaration={field: value for field, value in declaration.items() if value is not None},
            provenance=lineage.provenance.Provenance(parent, None if trained_on is None else str(trained_on), adopt),
            trust_polarity=trust_polarity,
        )
        return lineage.versions.get_model_summary(self._context, record.name)

    def models(self, *, compare: bool = False) -> list[ModelSummary]:
        """List the models, oldest first.

        Args:
            compare: Also measure them all on the same held-out trials: dev, or else pool labels.

        Returns:
            Each one's name, kind, parent and record of training.
        """
        return lineage.versions.list_models(self._context, compare=compare)

    def show_model(self, name: str | None = None, output: Location | None = None) -> ModelCard:
        """Describe what made a model.

        Args:
            name: A model other than the active one.
            output: A `.md` file for its model card.

        Returns:
            Its parent, data version, settings, seed, threshold, validation, and the reason for its adoption.
        """
        card = lineage.model_card.build_model_card(self._context, name)
        if path := to_path(output):
            self._context.check_overwrite(path)
            lineage.model_card.write_model_card(path, card)
        return card

    def diff_models(
        self, old: str, new: str, output: Location | None = None, *, sets: Names = (), by: Names = ()
    ) -> ModelDiff:
        """List the trials and calls on which two models decide differently.

        Args:
            old: The model to compare with.
            new: The model whose changes are counted as fixed or broken.
            output: A table for the changes.
            sets: Sets or roles. By default, the pool, dev and test sets.
            by: The columns to group by. By default, `label` and `attack`.

        Returns:
            The changes, and each group's counts with a paired test.
        """
        path = to_path(output)
        check_output_path(path, *TABLE_SUFFIXES)
        self._context.check_overwrite(path)
        diff = lineage.diff.diff_models(self._context, old, new, set_names=to_list(sets), by=to_list(by))
        if path:
            lineage.diff.write_changes(path, diff)
        return diff

    def use_model(self, name: str) -> ModelSummary:
        """Make a model the active one, even one that was not adopted.

        Args:
            name: As `models` gives it.

        Returns:
            Its entry in `models()`. The notes say if it failed validation, or if a better model is unused.
        """
        return lineage.versions.use_model(self._context, name)

    def remove_model(self, name: str, *, confirm: Confirmation = False) -> None:
        """Delete a model that is not active. Labels, rounds and the models made from it stay.

        Args:
            name: As `models` gives it.
            confirm: True, or a function that receives the consequence and decides. Otherwise nothing is deleted.
        """
        lineage.versions.remove_model(self._context, name, confirm)

    def export_model(
        self,
        name: str | None = None,
        output: Location | None = None,
        *,
        reject_real: float | None = None,
        windows: bool = True,
    ) -> Path:
        """Write a model as one file, with its threshold, calibration, detector settings and lineage.

        Args:
            name: A model other than the active one.
            output: A `.onnx` file for ONNX Runtime, or a `.safetensors` file for `curator.load_model`.
                By default, `NAME.safetensors`.
            reject_real: Set the file's threshold to reject this fraction of bona fide recordings.
            windows: Calibrate the search for partial spoofs. Without it, `predict` scores whole segments only.

        Returns:
            The file's path.
        """
        return lineage.export.export_model(
            self._context, name, to_path(output), reject_real=reject_real, windows=windows
        )

"""Registering, inspecting and erasing audio."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from curator import datasets
from curator.types import Role
from curator.workspace.base import Location, WorkspaceBase, to_list, to_location

if TYPE_CHECKING:
    from curator.datasets.assemble import AssembledSet
    from curator.datasets.confirmation import Confirmation
    from curator.datasets.erasure import ErasureResult
    from curator.datasets.merging import AddResult
    from curator.datasets.relink import RelinkResult
    from curator.datasets.sets import SetRemovalResult
    from curator.datasets.trial_details import TrialDetails
    from curator.manifests import Tabular
    from curator.store.catalog import SetInfo


class DatasetsMethods(WorkspaceBase):
    def add(
        self,
        source: Tabular,
        to: Role = "pool",
        *,
        name: str | None = None,
        audio_root: Location | None = None,
        unknown: bool = False,
        channel: int | None = None,
        label: str | None = None,
        bonafide_is: int | None = None,
        columns: Mapping[str, str] | None = None,
        encoding: str | None = None,
        sample_rate: int | None = None,
        restore: bool = False,
        confirm: Confirmation = False,
    ) -> AddResult:
        """Register audio as a set. Calls are cut into segments, and channels that differ become separate trials.

        Args:
            source: A directory, archive, table, DataFrame, ASVspoof protocol or Kaldi list.
            to: The set's role: pool, train, dev or test.
            name: The set's name. Default: its role.
            audio_root: The directory or URL that listed paths and ids are relative to.
            unknown: The set comes from elsewhere than the base training set.
            channel: Take only this channel; 0 is left.
            label: The label of every trial.
            bonafide_is: Where labels are 0 and 1, the one that means bona fide.
            columns: Columns' names by role, as in `{"label": "Verdict"}`.
            encoding: A table's text encoding, if it is not UTF-8, UTF-16 or Windows-1252.
            sample_rate: The rate in Hz, if a table's start and end count samples.
            restore: Also add recordings that `forget` erased.
            confirm: Proceed even if pool labels leave training. A callable is given the consequence, and decides.

        Returns:
            Counts of what was added, and the files that were set aside.
        """
        return datasets.registration.add_source(
            self._context,
            source,
            to,
            name=name,
            audio_root=to_location(audio_root) if audio_root else None,
            unknown=unknown,
            channel=channel,
            label=label,
            bonafide_is=bonafide_is,
            columns=columns,
            encoding=encoding,
            sample_rate=sample_rate,
            restore=restore,
            confirmation=confirm,
        )

    def assemble(
        self, recipe: str, corpora: Mapping[str, Location], *, dry_run: bool = False, confirm: Confirmation = False
    ) -> list[AssembledSet]:
        """Add one of the confidence poster's sets from your copies of the corpora.

        Args:
            recipe: T1, T2, T3, E1 or E2.
            corpora: Each corpus's directory or table, by its name in the recipe.
            dry_run: Count the trials, and add nothing.
            confirm: As in `add`.

        Returns:
            Each part of the recipe, with its counts beside the published ones.
        """
        paths = {name: Path(to_location(location)) for name, location in corpora.items()}
        return datasets.assemble.assemble_recipe(self._context, recipe, paths, dry_run=dry_run, confirmation=confirm)

    def sets(self) -> list[SetInfo]:
        """List the sets.

        Returns:
            Each set's name, role and totals, oldest first.
        """
        return datasets.sets.list_sets(self._context)

    def rename_set(self, old: str, new: str) -> SetInfo:
        """Rename a set. Its trials, labels and scores stay.

        Args:
            old: Its name.
            new: A name that no other set or role has.

        Returns:
            The set.
        """
        return datasets.sets.rename_set(self._context, old, new)

    def remove_set(self, name: str, *, confirm: Confirmation = False) -> SetRemovalResult:
        """Remove a set from the workspace. Its annotations count again if its audio is added to a pool.

        Args:
            name: The set's name.
            confirm: Must be true. A callable receives the consequence and returns a bool.

        Returns:
            How many trials were removed, and how many labels left or rejoined training.
        """
        return datasets.sets.remove_set(self._context, name, confirmation=confirm)

    def show(self, trial: Location) -> list[TrialDetails]:
        """Look up a trial's audio, votes, label, scores by model and rounds.

        Args:
            trial: A trial, a recording or a path.

        Returns:
            One record for a trial; for a call, one for each segment.
        """
        return datasets.trial_details.get_trial_details(self._context, os.fspath(trial))

    def relink(self, folder: Location) -> RelinkResult:
        """Find moved audio again by its bytes.

        Args:
            folder: Where the audio is now.

        Returns:
            How many trials were found, and how many are still missing.
        """
        return datasets.relink.relink_audio(self._context, to_location(folder))

    def forget(
        self, targets: Location | Sequence[Location], *, confirm: bool = False, find_copies: bool = True
    ) -> ErasureResult:
        """Erase all that the workspace holds about some recordings. The audio files are left.

        Args:
            targets: Trials, recordings or paths. Each stands for its whole recording, and for any copies.
            confirm: Without it, only list what would be erased.
            find_copies: Also search every recording for copies in another coding, which decodes them once.

        Returns:
            What was erased, and what could not be.
        """
        return datasets.erasure.forget_recordings(
            self._context, to_list(targets), erase=confirm, find_copies=find_copies
        )

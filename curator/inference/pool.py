"""An array index of the pool trials that are eligible for selection and training."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import numpy as np

from curator.context import Context
from curator.inference.outputs import TrialKeys
from curator.store import catalog
from curator.store.arrays import find_keys, to_key_array
from curator.types import Bools, Floats, Ints

_HASH_DIGITS = 15  # hexadecimal digits of a file digest that fit in an int64
_SEGMENTS_PER_RECORDING = 24  # sampled from every recording before any gives more, so that long calls do not dominate


@dataclass(frozen=True)
class PoolIndex:
    """One pool trial for each content key, sorted by key. Copies of train, dev and test trials are excluded."""

    trial_keys: TrialKeys
    speech: Floats
    """The fraction of each trial that is speech."""
    recordings: Ints
    """A hash of each trial's file."""
    sides: Ints
    """A hash of each trial's file and channel."""

    @classmethod
    def read(cls, context: Context) -> Self:
        pages, speech, recordings, channels = [], [np.zeros(0)], [np.zeros(0, int)], [np.zeros(0, int)]
        with context.db.read() as tx:
            for rows in catalog.iter_pool_rows(tx):
                ids, content_keys, speech_fractions, digests, page_channels = zip(*rows, strict=True)
                pages.append(TrialKeys(np.array(ids), to_key_array(content_keys)))
                speech.append(np.array(speech_fractions))
                recordings.append(np.array([int(digest[:_HASH_DIGITS] or "0", 16) for digest in digests]))
                channels.append(np.array([channel or 0 for channel in page_channels]))
        trial_keys = TrialKeys.concatenate(pages)
        id_order = np.argsort(trial_keys.ids)
        first_rows = id_order[np.unique(trial_keys.keys[id_order], return_index=True)[1]]
        hashes = np.concatenate(recordings)
        return cls(trial_keys, np.concatenate(speech), hashes, hashes + np.concatenate(channels)).select_rows(
            first_rows
        )

    def find_rows(self, content_keys: Collection[str]) -> Ints:
        """Return the row index of each key, or -1 if it is absent."""
        return find_keys(self.trial_keys.keys, to_key_array(content_keys))

    def select_rows(self, rows: Ints | Bools) -> Self:
        return type(self)(self.trial_keys[rows], self.speech[rows], self.recordings[rows], self.sides[rows])

    def sample_recordings(self, trial_count: int) -> TrialKeys:
        """Return `trial_count` trials from a uniform sample of recordings. It is a prefix of any larger sample."""
        order = np.argsort(self.recordings, kind="stable")
        positions = np.arange(len(order)) - np.searchsorted(self.recordings[order], self.recordings[order])
        return self.trial_keys[order[np.argsort(positions // _SEGMENTS_PER_RECORDING, kind="stable")[:trial_count]]]

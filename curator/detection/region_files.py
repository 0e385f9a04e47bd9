"""Spoofed regions as RTTM, and as label tracks for Audacity."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from curator.detection.verdicts import Region
from curator.files import write_atomically, write_file
from curator.manifests.tables import check_output_directory, check_output_path
from curator.types import get_file_stem

RegionWriter = Callable[[str, Sequence[Region]], None]
"""Writes the regions of the recording at a path."""

_UNSAFE_CHARACTERS = re.compile(r"[^\w.+@-]")  # RTTM separates its fields by white space
_MAX_NAME_BYTES = 200  # leaves room for a suffix within the 255 bytes that file systems allow


def check_region_outputs(rttm: Path | None, audacity: Path | None) -> None:
    check_output_path(rttm, ".rttm")
    check_output_directory(audacity)


def _format_rttm_line(file_id: str, region: Region) -> str:
    """RTTM numbers channels from 1, and gives the onset and the duration."""
    times = f"{region.start:.2f} {region.end - region.start:.2f}"
    return f"SPEAKER {file_id} {region.audio_channel + 1} {times} <NA> <NA> spoof <NA> <NA>\n"


def _format_audacity_line(region: Region) -> str:
    return f"{region.start:.6f}\t{region.end:.6f}\tspoof, channel {region.audio_channel}, score {region.score:+.2f}\n"


@contextmanager
def open_region_writer(rttm: Path | None, audacity: Path | None) -> Iterator[RegionWriter]:
    """Yield a writer to the file `rttm`, and to one file in the directory `audacity` for each spoofed recording.

    Both name a recording by its file's stem. Where spoofed recordings share one, the later ones get `-2`, `-3` etc.
    """
    used_ids: set[str] = set()

    def write_regions(path: str, regions: Sequence[Region]) -> None:
        if not regions or not (rttm or audacity):
            return
        stem = _UNSAFE_CHARACTERS.sub("_", get_file_stem(path)).encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
        file_id, number = stem, 1
        while file_id.lower() in used_ids:
            file_id = f"{stem}-{(number := number + 1)}"
        used_ids.add(file_id.lower())
        if rttm:
            rttm_file.writelines(_format_rttm_line(file_id, region) for region in regions)
        if audacity:
            lines = map(_format_audacity_line, sorted(regions, key=lambda region: region.start))
            write_file(audacity / f"{file_id}.labels.txt", "".join(lines))

    with ExitStack() as stack:
        if rttm:
            rttm_file = stack.enter_context(stack.enter_context(write_atomically(rttm)).open("w", encoding="utf-8"))
        yield write_regions

"""`predict`: a detector's predictions as a table and as region files, written as they are computed."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from curator.detection.detector import Detector, Prediction
from curator.detection.region_files import check_region_outputs, open_region_writer
from curator.detection.sources import list_audio_locations
from curator.detection.verdicts import decide_class
from curator.errors import CuratorError
from curator.manifests.tables import TABLE_SUFFIXES, check_output_path, write_table
from curator.metrics.calibration import Calibration

_COLUMNS = ("path", "score", "decision", "audio_channel", "start", "end", "problem")
_TIMELINE_COLUMNS = (*_COLUMNS, "region_start", "region_end", "region_score")
_OUTPUT_DECIMALS = 6  # about the precision of float32


@dataclass(frozen=True)
class PredictionSummary:
    model: str
    threshold: float
    """On the scale of the rows' scores."""
    bonafide: int
    spoof: int
    failed: int
    """The number of files that are unreadable or have no speech."""
    output: Path | None
    rows: list[dict[str, object]] | None
    """None if they were written to `output`."""


def _build_rows(
    prediction: Prediction, calibrate: Calibration, threshold: float, timeline: bool
) -> Iterator[tuple[object, ...]]:
    path, score = prediction.path, prediction.score
    if score is None:
        yield path, None, prediction.decision, None, None, None, prediction.problem, *[None] * 3 * timeline
    elif not timeline:
        region = prediction.audio_channel, prediction.start, prediction.end
        yield path, calibrate.scale * score + calibrate.offset, prediction.decision, *region, None
    for verdict in prediction.segments if timeline else ():
        segment, lowest = verdict.segment, verdict.most_suspect
        segment_score, region_score = (calibrate.scale * part.score + calibrate.offset for part in (segment, lowest))
        decision = decide_class(min(segment.score, lowest.score), threshold)
        yield path, segment_score, decision, *segment[:3], None, lowest.start, lowest.end, region_score


def _check_overwrite(output: Path | None, inputs: Iterable[str | Path]) -> None:
    """Raise if writing `output` would replace one of `inputs`, or the archive that holds one."""
    if output is None or not output.is_file():
        return
    target = output.resolve()
    for location in inputs:
        if Path(location).resolve().is_relative_to(target):
            raise CuratorError(f"Cannot write {output}: that would replace the input {location}. Choose another path.")


def write_predictions(
    detector: Detector,
    audio: Sequence[str],
    *,
    output: Path | None,
    channel: int | None,
    timeline: bool,
    calibrated: bool,
    rttm: Path | None,
    audacity: Path | None,
) -> PredictionSummary:
    check_output_path(output, *TABLE_SUFFIXES)
    check_region_outputs(rttm, audacity)
    calibration = detector.settings.calibration if calibrated else Calibration(1.0, 0.0)
    if calibration is None:
        raise CuratorError("--calibrated needs a model that was exported with a dev set or a labelled random sample.")
    locations = [location for source in audio for location in list_audio_locations(source)]
    for path in (output, rttm):
        _check_overwrite(path, [detector.path, *locations])
    columns, counts = _TIMELINE_COLUMNS if timeline else _COLUMNS, Counter[str]()

    def iter_rows() -> Iterator[list[object]]:
        with open_region_writer(rttm, audacity) as write_regions:
            for prediction in detector.iter_predictions(locations, channel=channel):
                counts[prediction.decision] += 1
                write_regions(prediction.path or "", prediction.regions)
                for row in _build_rows(prediction, calibration, detector.threshold, timeline):
                    yield [round(cell, _OUTPUT_DECIMALS) if isinstance(cell, float) else cell for cell in row]

    rows = None if output else [dict(zip(columns, row, strict=True)) for row in iter_rows()]
    if output:
        write_table(output, columns, iter_rows(), separator="\t")
    threshold = calibration.scale * detector.threshold + calibration.offset
    failed_count = counts.total() - counts["bonafide"] - counts["spoof"]
    return PredictionSummary(
        detector.settings.name, threshold, counts["bonafide"], counts["spoof"], failed_count, output, rows
    )

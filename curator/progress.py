"""Log messages and progress bars, both on stderr. Raise the `curator` logger above INFO to silence them."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

logger = logging.getLogger("curator")


class _TqdmHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


logger.addHandler(_TqdmHandler())
logger.setLevel(logging.INFO)
logger.propagate = False


def log_info(message: str) -> None:
    logger.info("%s", message)


@contextmanager
def suppress_duplicate_logs() -> Iterator[None]:
    """Log each distinct message only once within the block."""
    logged: set[str] = set()

    def filter_duplicates(record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in logged
        logged.add(record.getMessage())
        return is_new

    logger.addFilter(filter_duplicates)
    try:
        yield
    finally:
        logger.removeFilter(filter_duplicates)


def create_progress_bar(description: str, total: int, unit: str = "clip") -> tqdm:
    """Return a progress bar that appears after a delay, and redraws rarely if stderr is not a terminal."""
    is_terminal = sys.stderr.isatty()
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        delay=0.5 if is_terminal else 2,
        mininterval=0.2 if is_terminal else 5,
        dynamic_ncols=True,
        disable=not total or not logger.isEnabledFor(logging.INFO),
    )


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

"""Input size limits. Each is far above real use, and bounds the time or memory that invalid input can cost."""

from curator.errors import CuratorError

MAX_RECORDING_HOURS = 24
MAX_SAMPLE_RATE_HZ = 768_000
MAX_TABLE_BYTES = 2 * 1024**3
MAX_TABLE_ROWS = 10_000_000
MAX_BUDGET = 100_000


def check_budget(budget: int) -> None:
    if not 1 <= budget <= MAX_BUDGET:
        raise CuratorError(f"budget={budget} is out of range: it must be between 1 and {MAX_BUDGET:,} trials.")


def check_seed(seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise CuratorError(f"seed={seed} is out of range: it must be between 0 and {2**32 - 1}.")

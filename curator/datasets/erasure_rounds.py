"""Redacting a recording's ids and paths from the filters that rounds store."""

import posixpath
import re
from collections.abc import Sequence

from curator.store import rounds
from curator.store.database import Transaction
from curator.types import Trial

_REPLACEMENT = "erased"  # a bare word, so that a redacted condition still parses
_NAMES_A_TRIAL = re.compile(r"^like |\b(trial|recording|path)\b", re.IGNORECASE)
_MIN_DISTINCTIVE_LENGTH = 6  # heuristic: a shorter id, such as `1`, may be a value of any other column


def redact_round_settings(tx: Transaction, trials: Sequence[Trial]) -> None:
    paths = {trial.span.location for trial in trials}
    terms = {name for trial in trials for name in (trial.name, trial.parent, trial.recording)}
    terms = (terms | paths | set(map(posixpath.basename, paths))) - {""}
    alternatives = "|".join(map(re.escape, sorted(terms, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![\w.-])({alternatives})(-ch\d+)?(?![\w-]|\.\w)")

    def redact_text(text: str) -> str:
        min_length = 0 if _NAMES_A_TRIAL.search(text) else _MIN_DISTINCTIVE_LENGTH
        return pattern.sub(lambda match: _REPLACEMENT if len(match[1]) >= min_length else match[0], text)

    for round_ in rounds.list_rounds(tx):
        settings = dict(round_.settings)
        if "filters" in settings:
            settings["filters"] = list(map(redact_text, settings["filters"]))
        if "where" in settings.get("scope", {}):
            settings["scope"] = settings["scope"] | {"where": list(map(redact_text, settings["scope"]["where"]))}
        if settings != round_.settings:
            rounds.update_round(tx, round_.number, settings=settings)

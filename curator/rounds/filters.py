"""A round's `--set`, `--where` and `--max-per` options. `scope.build_scope` applies them."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self


@dataclass(frozen=True, kw_only=True)
class PoolFilters:
    sets: Sequence[str] = ()
    where: Sequence[str] = ()
    max_per: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        return cls(**settings.get("scope", {}))

    def to_settings(self) -> dict[str, Any]:
        """Return the filters for a round's settings: as data (`scope`) and as command-line options (`filters`)."""
        quotas = [f"{column}={limit}" for column, limit in self.max_per.items()]
        arguments = {"--set": self.sets, "--where": self.where, "--max-per": quotas}
        options = [f"{option} {shlex.quote(value)}" for option, values in arguments.items() for value in values]
        scope = {"sets": list(self.sets), "where": list(self.where), "max_per": dict(self.max_per)}
        return {"scope": scope, "filters": options}

    def __bool__(self) -> bool:
        return bool(self.sets or self.where or self.max_per)

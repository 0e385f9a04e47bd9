"""Several frozen extractors as one, so that a clip is decoded only once for all of them."""

from collections.abc import Sequence
from pathlib import Path

from torch import nn

from curator.models.base import Extractor
from curator.types import Floats


class CompositeExtractor(Extractor):
    """Prefixes the name of each output with the index of its extractor."""

    def __init__(self, extractors: Sequence[Extractor]) -> None:
        super().__init__()
        self.extractors = nn.ModuleList(extractors)
        self.extractors_by_prefix = {f"{index}/": extractor for index, extractor in enumerate(extractors)}

    @property
    def sources(self) -> list[Extractor]:
        return list(self.extractors_by_prefix.values())

    def prepare(self, scratch: Path) -> None:
        for extractor in self.sources:
            extractor.prepare(scratch)

    def infer(self, waves: Sequence[Floats]) -> dict[str, Floats]:
        outputs = {prefix: extractor.infer(waves) for prefix, extractor in self.extractors_by_prefix.items()}
        return {prefix + name: rows for prefix, arrays in outputs.items() for name, rows in arrays.items()}

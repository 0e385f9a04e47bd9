"""`assemble`: building the confidence poster's sets (T1, T2, T3, E1, E2) from the user's copies of the corpora."""

import tomllib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from curator import config
from curator.context import Context
from curator.datasets.confirmation import Confirmation
from curator.datasets.merging import AddResult
from curator.datasets.registration import add_manifest
from curator.errors import CuratorError
from curator.manifests.entries import Manifest, ManifestOptions, read_manifest
from curator.progress import log_info


@dataclass(frozen=True)
class AssembledSet:
    set: str
    listed: dict[str, int]
    published: dict[str, int]
    added: AddResult | None


def _read_part_manifest(part: dict[str, Any], corpora: Mapping[str, Path]) -> Manifest:
    corpus = part["corpus"]
    if corpus not in corpora:
        expected = "its directory" if "file" in part else "a labelled table or directory"
        raise CuratorError(f"The corpus '{corpus}' has no path. Pass --corpus {corpus}=PATH, where PATH is {expected}.")
    source, audio_root = corpora[corpus], None
    if "file" in part and source.is_dir():
        protocol = next(source.rglob(part["file"]), None)
        if protocol is None:
            raise CuratorError(f"There is no {part['file']} below {source}.")
        # The full release has separate trees for logical access and physical access.
        audio_root = str(protocol.parents[1] if protocol.parent.name.endswith("protocols") else source)
        source = protocol
    manifest = read_manifest(str(source), ManifestOptions(audio_root))
    if "attacks" not in part:
        return manifest
    entries = []
    for entry in manifest.entries:
        if entry.attributes.get("attack") in part["attacks"]:
            entries.append(entry)
        elif manifest.row_counts:
            manifest.row_counts.exclude_row(entry.row, "with another attack", was_used=True)
    return replace(manifest, entries=entries)


def assemble_recipe(
    context: Context, name: str, corpora: Mapping[str, Path], *, dry_run: bool, confirmation: Confirmation
) -> list[AssembledSet]:
    recipes = config.list_packaged_configs("sets")
    if name.upper() not in recipes:
        raise CuratorError(f"There is no recipe '{name}'. Choose from: {', '.join(recipes)}.")
    parts = tomllib.loads(recipes[name.upper()].read_text(encoding="utf-8"))["part"]
    manifests, results = [_read_part_manifest(part, corpora) for part in parts], []
    for part, manifest in zip(parts, manifests, strict=True):
        set_name, role, expected, unknown = part["name"], part["role"], part["expect"], part.get("unknown", False)
        counts = Counter(entry.label for entry in manifest.entries)
        actual = {label: counts[label] for label in expected}
        if actual != expected:
            log_info(f"{set_name} has the label counts {actual}; the poster's set has {expected}.")
        added = None
        if manifest.entries and not dry_run:
            added = add_manifest(context, manifest, role, name=set_name, unknown=unknown, confirmation=confirmation)
        results.append(AssembledSet(set_name, actual, expected, added))
    return results

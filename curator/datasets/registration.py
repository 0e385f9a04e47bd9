"""`add`: registering audio as a set. Adding the same source again changes nothing."""

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import get_args

from curator.audio import locations
from curator.batching import batch_by_size_or_timeout
from curator.context import Context
from curator.datasets.confirmation import Confirmation, require_confirmation
from curator.datasets.merging import AddResult, ManifestMerger
from curator.datasets.orphaned_annotations import restore_labels
from curator.errors import CuratorError
from curator.labels.state import read_label_state
from curator.manifests import Tabular
from curator.manifests.entries import Manifest, ManifestOptions, read_manifest
from curator.progress import format_count, log_info
from curator.store import catalog
from curator.store.erasure import Tombstones
from curator.store.files import record_input_table
from curator.types import CLASS_NAMES, Role, Trial

_COMMIT_TRIALS = 200_000  # trials per transaction; large because each commit rewrites much of the content index
_COMMIT_SECONDS = 15  # timeout after which a partial batch is committed: the most work that an interruption loses


def add_source(
    context: Context,
    source: Tabular,
    role: Role,
    *,
    name: str | None,
    audio_root: str | None,
    unknown: bool,
    channel: int | None,
    label: str | None,
    bonafide_is: int | None,
    columns: Mapping[str, str] | None,
    encoding: str | None,
    sample_rate: int | None,
    restore: bool,
    confirmation: Confirmation,
) -> AddResult:
    if role not in get_args(Role):
        raise CuratorError(f"'{role}' is not a role. Choose from: {', '.join(get_args(Role))}.")
    if label and role == "pool":
        raise CuratorError(f"--label {label} cannot be used with a pool. Pass --to train, dev or test.")
    options = ManifestOptions(audio_root, role != "pool", bonafide_is, label, columns, encoding, sample_rate)
    manifest = read_manifest(source, options)
    result = add_manifest(
        context, manifest, role, name=name, unknown=unknown, channel=channel, restore=restore, confirmation=confirmation
    )
    if any("past the end" in rejected.detail for rejected in result.set_aside):
        log_info("If the times count samples, pass --sample-rate HZ, or 1000 for milliseconds.")
    with context.db.write() as tx:
        record_input_table(tx, context.root, source)
    return result


def add_manifest(
    context: Context,
    manifest: Manifest,
    role: Role,
    *,
    name: str | None = None,
    unknown: bool = False,
    channel: int | None = None,
    restore: bool = False,
    confirmation: Confirmation = False,
) -> AddResult:
    result = AddResult(name or role, role, unlisted=manifest.unlisted_count, passed_over=manifest.skipped_file_counts)
    result.row_counts = manifest.row_counts
    _prepare_entries(manifest, role, unknown=unknown, channel=channel)
    is_known = role != "pool" and not unknown
    with context.lock_job("adding audio"):
        with context.db.read() as tx:
            tombstones = Tombstones(tx)
        existing = _load_existing_trials(context, result.set, role, is_known)
        merger = ManifestMerger(existing, manifest, result, None if restore else tombstones)
        changes: Iterable[list[Trial]] = merger.compute_changes(context.config.compute)
        if role in ("dev", "test"):
            changes = list(changes)
            _confirm_label_loss(context, {trial.digest for trial in chain(*changes)}, role, confirmation)
        for batch in batch_by_size_or_timeout(changes, size=_COMMIT_TRIALS, seconds=_COMMIT_SECONDS, get_size=len):
            with context.db.write() as tx:
                set_id = catalog.get_or_create_set(tx, result.set, role, is_known)
                context.catalog.save_trials(tx, set_id, list(chain(*batch)))
        with context.db.write() as tx:
            if restored_count := restore_labels(context, tx):
                log_info(f"Restored the annotations of {format_count(restored_count, 'trial')} from a removed set.")
            if restore:
                tombstones.delete_restored(tx)
            catalog.refresh_set_totals(tx)
    if result.row_counts:
        result.row_counts.log_summary(manifest.source)
    return result


def _confirm_label_loss(context: Context, digests: set[str], role: Role, confirmation: Confirmation) -> None:
    """Require confirmation if holding out the recordings with these `digests` removes pool labels from training."""
    with context.db.read() as tx:
        state, new_digests = read_label_state(context, tx), digests - catalog.get_held_out_digests(tx)
        labelled = context.catalog.find_by_column(tx, "content", state.labelled_keys)
        train_count = catalog.count_manifest_labels(tx, "train", new_digests)
    if pool_count := state.count_labels({trial.content_key for trial in labelled if trial.digest in new_digests}):
        loss = f"{format_count(pool_count, 'label')} from the pool"
        loss += f" and {train_count:,} from train sets" if train_count else ""
        consequence = f"This takes {loss} out of training, since their recordings would be in {role}."
        require_confirmation(confirmation, consequence)
    if total := pool_count + train_count:
        log_info(
            f"{format_count(total, 'label')} left training: nothing in a {role} recording is trained on. "
            "To undo this, run `curator set remove`."
        )


def _prepare_entries(manifest: Manifest, role: Role, *, unknown: bool, channel: int | None) -> None:
    """Validate the entries, and apply `role` and `channel` to them in place."""
    if channel is not None and channel < 0:
        raise CuratorError(f"channel={channel} is out of range: channels are numbered from 0 (0 is left, 1 is right).")
    if role == "pool" and manifest.has_labels:
        log_info("A pool is unlabelled, so its labels were not read. Import them with `curator label FILE`.")
    for entry in manifest.entries:
        if role == "pool":
            entry.label = None
        if channel is not None:
            if entry.span.channel not in (None, channel):
                raise CuratorError(
                    f"{manifest.source}, row {entry.row}: it names channel {entry.span.channel}, "
                    f"but --channel is {channel}. Omit --channel."
                )
            entry.span = entry.span._replace(channel=channel)
        if entry.label is None and role in ("train", "dev") and not unknown:
            position = f"row {entry.row}" if entry.row else entry.relative_path
            raise CuratorError(
                f"{manifest.source}, {position}: no label, which a {role} set requires. "
                "Add a 'label' column, use directories named bonafide and spoof, or pass --label."
            )
        if entry.label not in (None, *CLASS_NAMES):
            entry.rejection_reason = f"its label is '{entry.label}'"
    if not any(entry.rejection_reason or locations.read_stamp(entry.span.location) for entry in manifest.entries):
        raise CuratorError(
            f"None of the files in {manifest.source} exists (such as {manifest.entries[0].span.location}). "
            "Pass their directory as --audio-root."
        )


def check_set_name(name: str, role: Role) -> None:
    if not name.strip() or (name != role and name in get_args(Role)):
        raise CuratorError(f"A {role} set cannot be named '{name}'. The name must not be blank or another role.")


def _load_existing_trials(context: Context, name: str, role: Role, is_known: bool) -> list[Trial]:
    check_set_name(name, role)
    with context.db.read() as tx:
        matches = [info for info in catalog.list_sets(tx) if info.name == name]
        if matches and (matches[0].role, matches[0].known) != (role, is_known):
            kind = f"{'known' if matches[0].known else 'unknown'} {matches[0].role}"
            raise CuratorError(f"'{name}' is already a {kind} set. Give this one another name with --name.")
        return context.catalog.list_in_sets(tx, matches, usable_only=False)

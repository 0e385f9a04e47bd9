"""`check`: the integrity checks, then the data checks."""

from dataclasses import replace

from curator.analysis.checks import integrity, overlap
from curator.analysis.checks.findings import Finding
from curator.analysis.checks.label_errors import check_label_errors
from curator.analysis.checks.shortcuts import check_shortcuts
from curator.context import Context
from curator.labels.splits import sample_trials
from curator.labels.state import read_label_state
from curator.progress import log_info
from curator.store import catalog, lineage
from curator.trials.audio_files import verify_files
from curator.trials.recordings import split_bags
from curator.types import Trial

_MAX_DECODED_PER_SET = 20_000  # Resource limit on the trials decoded for near-duplicates and shortcuts.
_QUICK_SHORTCUT_SAMPLE_SIZE = 200  # Resource limit: trials per set that a quick check measures for shortcuts.


def check_workspace(context: Context, *, quick_limit: int | None = None) -> list[Finding]:
    """Return all findings. A damaged database, model or cache skips the checks that depend on it.

    With `quick_limit`, check that many trials per set and that many annotated trials, use only cached model outputs,
    and skip the database check.
    """
    if not quick_limit and (errors := context.db.check_integrity()):
        return [Finding("database", "error", "The database is damaged.", "Restore curator.db from a copy.", errors)]
    with context.db.read() as tx:
        sets, label_state = catalog.list_sets(tx), read_label_state(context, tx)
        records, active_name = lineage.list_models(tx), lineage.get_active_name(tx)
        trials = [trial for info in sets for trial in context.catalog.read_page(tx, [info], 0, quick_limit)]
        if quick_limit:
            annotated = context.catalog.find_by_column(tx, "content", sorted(label_state.consensus)[:quick_limit])
            trials = list({trial.id: trial for trial in trials + annotated}.values())
    available, failures = verify_files(context, [trial for trial in trials if not trial.problem])
    damage = [*integrity.check_models(records, context.get_model_path), *integrity.check_caches(context.root / "cache")]
    findings = [*damage, *integrity.report_audio_failures(failures, label_state)]
    findings += integrity.check_unused_trials(trials, label_state)
    if damage:
        return findings

    roles = {info.name: info.role for info in sets}
    by_set: dict[str, list[Trial]] = {name: [] for name in roles}
    for trial in split_bags(available)[0]:  # A segment of a spoofed call may be bona fide, so bags are excluded.
        by_set[trial.set].append(replace(trial, label=trial.label or label_state.get_label(trial.content_key)))
    if any(len(members) > _MAX_DECODED_PER_SET for members in by_set.values()):
        log_info(f"Near-copy and shortcut checks use a sample of {_MAX_DECODED_PER_SET:,} trials of each larger set.")
    samples = (sample_trials((t for t in available if t.set == name), _MAX_DECODED_PER_SET) for name in roles)
    findings += overlap.check_duplicates(available, roles)
    findings += overlap.check_conflicting_labels([trial for members in by_set.values() for trial in members])
    findings += overlap.check_near_duplicates(context, [trial for sample in samples for trial in sample], roles)
    findings += overlap.check_shared_speakers(available, roles)
    if active_name:
        findings += check_label_errors(context, active_name, by_set, cached_only=bool(quick_limit))
    sample_size = _QUICK_SHORTCUT_SAMPLE_SIZE if quick_limit else _MAX_DECODED_PER_SET
    for name, members in by_set.items():
        findings += check_shortcuts(context, name, sample_trials((t for t in members if t.label), sample_size))
    return findings

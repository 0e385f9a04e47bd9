"""Matching a checkpoint's names to a network's, through the wrappers that training frameworks add."""

from collections.abc import Iterable, KeysView

from torch import Tensor

from curator.errors import CuratorError
from curator.models.base import select_by_prefix
from curator.progress import format_count, log_info

_WRAPPERS = ("module", "_orig_mod")  # added by DataParallel and by torch.compile, at any depth


def strip_wrapper_names(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def match_state_names(state: dict[str, Tensor], expected_names: Iterable[str]) -> dict[str, Tensor]:
    """Return `state` under `expected_names`. Either side may be nested in a wrapper, such as Lightning's `model.`.

    If no renaming gives exactly those names, `state` is returned unchanged, and loading it lists the differences.
    """
    names = {strip_wrapper_names(name): name for name in expected_names}
    if not names or state.keys() == set(names.values()):
        return state
    saved = {strip_wrapper_names(name): tensor for name, tensor in state.items()}
    # The user may have wrapped the network in a class of their own, which is absent from the checkpoint's names.
    outer_prefix = next(iter(names)).partition(".")[0] + "."
    inner_names = select_by_prefix(names, outer_prefix)
    for candidates in (names, inner_names) if len(inner_names) == len(names) else (names,):
        if (prefix := _find_prefix(saved, candidates.keys())) is not None:
            has_extra_names = candidates is inner_names and len(saved) > len(inner_names)
            if has_extra_names and f".{prefix}".endswith(f".{outer_prefix}"):
                break  # both sides have that attribute, so its siblings are layers that the network lacks
            if others := [name for name in saved if not name.startswith(prefix)]:
                log_info(f"Loaded `{prefix}*`. Ignored {format_count(len(others), 'tensor')}, such as `{others[0]}`.")
            return {candidates[name]: tensor for name, tensor in select_by_prefix(saved, prefix).items()}
    return state


def _find_prefix(saved: dict[str, Tensor], names: KeysView[str]) -> str | None:
    """Return the prefix under which `saved` holds exactly `names`, or None."""
    first_name = next(iter(names))
    prefixes = [name.removesuffix(first_name) for name in saved if f".{name}".endswith(f".{first_name}")]
    matches = [prefix for prefix in prefixes if select_by_prefix(saved, prefix).keys() == names]
    matches = [prefix for prefix in matches if prefix == "model."] or matches  # not its moving average, or a teacher
    if len(matches) > 1:
        raise CuratorError(
            f"The checkpoint holds the network under both `{matches[0]}` and `{matches[1]}`. Save just one."
        )
    return matches[0] if matches else None

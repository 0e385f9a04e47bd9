"""All access to the Hugging Face Hub, and to `transformers`, which is imported only when a model needs it."""

import importlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub.constants
import tenacity

from curator.errors import CuratorError
from curator.extras import require_extra
from curator.progress import format_count

_TRAINING_ONLY_WEIGHT = "masked_spec_embed"
_COMMIT_HASH = re.compile(r"[0-9a-f]{40}")
_DOWNLOAD_ATTEMPTS = 4  # a heuristic: enough to outlast a brief fault of the Hub
_MAX_TIMEOUT_SECONDS = 86_400  # above 24 days, a timeout overflows the 32-bit milliseconds of `poll`
_RETRY_DELAY_SECONDS = 0.5  # doubles after each attempt, so that a lasting fault costs 3.5 s


@contextmanager
def translate_load_errors(name: str, hint: str = "") -> Iterator[None]:
    """Convert a failure to load `name` to a `CuratorError` that ends in `hint`."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        yield
    except CuratorError:
        raise
    except Exception as error:  # the Hub's client, its HTTP library and the file readers share no base error
        summary = str(error).partition("\n")[0] or type(error).__name__
        raise CuratorError(f"Cannot load '{name}': {summary.rstrip('.')}. {hint}".strip()) from error


def import_transformers() -> Any:
    with require_extra("transformers", "This Hugging Face model"):
        transformers = importlib.import_module("transformers")
    transformers.logging.set_verbosity_error()  # it would list every layer that is omitted on purpose
    return transformers


@contextmanager
def use_transformers(name: str, hint: str = "") -> Iterator[Any]:
    """Yield the `transformers` module, under `translate_load_errors`."""
    transformers = import_transformers()
    # Cached weights load in under 2 s, and need no progress bar.
    previous_hook = transformers.logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"delay": 2}))
    try:
        with translate_load_errors(name, hint):
            yield transformers
    finally:
        transformers.logging.set_tqdm_hook(previous_hook)


def _is_transient(error: BaseException) -> bool:
    """Exclude invalid input, a refused request, and an unreachable Hub, which its client has already retried."""
    cause = error.__cause__ or error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    is_permanent = isinstance(cause, ValueError | FileNotFoundError) or status in (401, 403, 404)
    return isinstance(error, Exception) and not is_permanent


def _download_with_retries(load: Callable[..., Any], name: str, *arguments: Any, **options: Any) -> Any:
    """Call `load` on the Hub repository `NAME` or `NAME@REVISION`, and retry transient errors."""
    constants = huggingface_hub.constants
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    repository, _, revision = name.partition("@")
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        stop=tenacity.stop_after_attempt(_DOWNLOAD_ATTEMPTS),
        wait=tenacity.wait_exponential(_RETRY_DELAY_SECONDS),
        reraise=True,
    )
    return retrying(load, repository, *arguments, revision=revision or "main", **options)


def fetch_file(name: str, file_name: str) -> Path | None:
    """Return the local path of a file of a directory, `NAME` or `NAME@REVISION`, or None if it has no such file."""
    if Path(name).is_dir():
        return path if (path := Path(name, file_name)).is_file() else None
    repository, _, revision = name.partition("@")
    # The Hub's documented cache layout. A commit's files never change, and the client takes half a second to start.
    snapshots = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "snapshots")
    if _COMMIT_HASH.fullmatch(revision) and (path := snapshots / revision / file_name).is_file():
        return path
    try:
        return Path(_download_with_retries(huggingface_hub.hf_hub_download, name, file_name))
    except huggingface_hub.errors.LocalEntryNotFoundError:  # the Hub is unreachable, so the file may still exist
        raise
    except huggingface_hub.errors.EntryNotFoundError:
        return None


def fetch_config_path(name: str) -> Path:
    if path := fetch_file(name, "config.json"):
        return path
    raise FileNotFoundError("it has no config.json")


def pin_revision(name: str, hint: str = "") -> str:
    """Resolve a Hub model's `NAME` or `NAME@REVISION` to the immutable `NAME@COMMIT`. A directory is returned as is."""
    if Path(name).is_dir():
        return name
    with translate_load_errors(name, hint):
        config_path = fetch_config_path(name)
    return f"{name.partition('@')[0]}@{config_path.parent.name}"  # the Hub's cache has a directory for each commit


def load_pretrained(auto_class: Any, name: str, **options: Any) -> Any:
    """Call `auto_class.from_pretrained` on a directory, `NAME` or `NAME@REVISION`. Code from the Hub is never run."""
    if Path(name).is_dir():
        return auto_class.from_pretrained(name, trust_remote_code=False, **options)
    return _download_with_retries(auto_class.from_pretrained, name, trust_remote_code=False, **options)


def load_network(auto_class: Any, name: str, *, prefix: str = "", **options: Any) -> Any:
    """Load a network, refusing a checkpoint that lacks a weight under `prefix`: that would be left random."""
    network, report = load_pretrained(
        auto_class, name, output_loading_info=True, ignore_mismatched_sizes=True, **options
    )
    keys = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    invalid_keys = sorted(key for key in keys if key.startswith(prefix) and not key.endswith(_TRAINING_ONLY_WEIGHT))
    if any("classifier" in key for key in invalid_keys):
        raise CuratorError(f"'{name}' has no matching trained classifier. To use it as an encoder, set probe.encoder.")
    reject_invalid_weights(name, invalid_keys)
    return network


def reject_invalid_weights(name: str, invalid_keys: list[str]) -> None:
    if invalid_keys:
        raise CuratorError(
            f"The weights in '{name}' do not match its config: {format_count(len(invalid_keys), 'tensor')} "
            f"would be random, such as `{invalid_keys[0]}`. "
            "Load them into the `transformers` network, and save that with `save_pretrained`."
        )

"""Selection of the device and the floating-point precision."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from curator.errors import CuratorError
from curator.progress import log_info


def select_device(name: str) -> torch.device:
    """Return the device `name`. `auto` is the first GPU if the installed PyTorch can run on it, and else the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
        if problem := _find_device_problem(torch.device(name)):
            log_info(f"Using the CPU, since {problem}.")
            name = "cpu"
    device = torch.device(name)
    if problem := _find_device_problem(device):
        raise CuratorError(f"Cannot use device '{name}': {problem}. Use --device cpu, or a PyTorch build for this GPU.")
    if device.type == "cuda":
        # TF32's 10-bit mantissa is too coarse for scores accurate to 0.01.
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False
        # From torch 2.9, cuDNN then inherits `fp32_precision`, which a user may have set to "tf32".
        torch.backends.cudnn.fp32_precision = "ieee"
    return device


@cache
def _find_device_problem(device: torch.device) -> str | None:
    if device.type == "cpu":
        return None
    if (device.index or 0) >= torch.get_device_module(device).device_count():
        return f"PyTorch has no device '{device}'"
    try:
        torch.ones(1, device=device).add(1).item()  # fails if the build has no kernels for this card
    except RuntimeError as error:
        return f"PyTorch cannot run on '{device}' ({str(error).splitlines()[0]})"
    return None


@contextmanager
def use_deterministic_kernels(device: torch.device) -> Iterator[None]:
    """Make a seeded run repeatable on a GPU. An operation with no deterministic kernel gives PyTorch's warning."""
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS's documented setting for repeatability
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def has_fast_bfloat16(device: torch.device) -> bool:
    """Without hardware support, bfloat16 is emulated and slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def use_mixed_precision(device: torch.device, enabled: bool = True) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled and has_fast_bfloat16(device))


def use_full_precision(tensor: torch.Tensor) -> torch.autocast:
    return torch.autocast(tensor.device.type, enabled=False)

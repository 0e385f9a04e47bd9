"""Constant tensors that front ends share."""

import torch
from torch import Tensor, nn


def register_constants(module: nn.Module, **tensors: Tensor) -> None:
    """Register `tensors` as float32 buffers, which follow `module.to(device)` but are not saved."""
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor.float().contiguous(), persistent=False)


def build_inverse_dft_matrix(fft_size: int) -> Tensor:
    """Return `irfft` as a (2 x bins, fft_size) matrix on the real and then the imaginary parts, which ONNX can run."""
    identity = torch.eye(fft_size // 2 + 1, dtype=torch.float64)
    return torch.fft.irfft(torch.cat([identity, 1j * identity]), fft_size)

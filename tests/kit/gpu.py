"""A simulated GPU. Unlike torch's fake tensors, its tensors hold values, so whole jobs run and can be compared."""

from contextlib import nullcontext

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from curator.models.hardware import select_device

GPU = torch.device("cuda", 0)
# CUDA takes these functions' indices and lengths from the CPU.
MIXED_DEVICE_FUNCTIONS = {
    "__getitem__",
    "__setitem__",
    "_pack_padded_sequence",
    "_pad_packed_sequence",
    "lstm",
    "copy_",
}


def is_on_gpu(tensor):
    return tensor.__dict__.get("on_gpu", False)


def mark_device(result, is_gpu):
    for tensor in tree_leaves(result):
        if isinstance(tensor, Tensor):
            tensor.__dict__["on_gpu"] = is_gpu
    return result


def use_gpu():
    """Return a context with the real GPU if there is one, or else the simulated one."""
    return nullcontext(select_device("cuda")) if torch.cuda.is_available() else SimulatedGpu()


class SimulatedGpu(TorchFunctionMode):
    """Tensors sent to `cuda` stay on the CPU, but report that device and raise the errors that CUDA tensors raise."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        is_gpu = any(map(is_on_gpu, tensors))
        if name == "__get__" and is_gpu:
            gpu_attributes = {"device": GPU, "is_cuda": True, "is_cpu": False}
            if (attribute := getattr(function.__self__, "__name__", "")) in gpu_attributes:
                return gpu_attributes[attribute]
        if name == "__set__" and function.__self__.__name__ == "data":
            mark_device(args[0], is_on_gpu(args[1]))
            return function(*args)
        if name in ("to", "cpu", "cuda"):
            return self._move_tensor(name, args, kwargs)
        if kwargs.get("device") is not None:
            is_gpu = torch.device(kwargs.pop("device")).type == "cuda"
            return mark_device(function(*args, **kwargs), is_gpu)
        if is_gpu and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        cpu_tensors = [leaf for leaf in tensors if leaf.ndim and not is_on_gpu(leaf)]
        if name in MIXED_DEVICE_FUNCTIONS:
            is_gpu, cpu_tensors = is_on_gpu(args[0]), [leaf for leaf in cpu_tensors if leaf.is_floating_point()]
        if is_gpu and cpu_tensors and name != "_has_compatible_shallow_copy_type":
            raise RuntimeError(f"{name}: expected all tensors to be on the same device, but found cuda:0 and cpu")
        result = function(*args, **kwargs)
        if is_gpu and name in ("_pack_padded_sequence", "_pad_packed_sequence"):
            return mark_device(result[0], True), result[1]  # the lengths stay on the CPU
        return mark_device(result, True) if is_gpu else result

    def _move_tensor(self, name, args, kwargs):
        tensor, *targets = args
        if name != "to":
            return mark_device(tensor.clone(), name == "cuda")
        if targets and isinstance(targets[0], Tensor):
            return mark_device(tensor.to(targets[0].dtype, copy=True), is_on_gpu(targets[0]))
        device, dtype, *_ = torch._C._nn._parse_to(*targets, **kwargs)
        is_gpu = is_on_gpu(tensor) if device is None else device.type == "cuda"
        return mark_device(tensor.to(dtype or tensor.dtype, copy=True), is_gpu)

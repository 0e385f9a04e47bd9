"""Loading LFCC-LCNN-LSTM checkpoints from NII's project-NN-Pytorch-scripts."""

import re
from itertools import accumulate

import torch
from torch import Tensor

from curator.errors import CuratorError
from curator.models.adapters.checkpoints import strip_wrapper_names
from curator.models.networks.lcnn import BLOCK_LAYOUTS
from curator.models.networks.lcnn_optimized import Lcnn

_HEAD = "m_output_act.0"


def _map_trunk_names() -> dict[str, str]:
    """Map NII's module names, which number all convolutions, activations, pools and norms in sequence, to `Lcnn`'s."""
    sizes = [2 + block.pool + block.has_norm for block in BLOCK_LAYOUTS]
    names = {}
    for block, (size, end) in enumerate(zip(sizes, accumulate(sizes), strict=True)):
        names[f"m_transform.0.{end - size}"] = f"blocks.{block}.conv"
        names[f"m_transform.0.{end - 1}"] = f"blocks.{block}.norm"
    return names


def convert_checkpoint(weights: dict[str, Tensor]) -> Lcnn:
    weights = {strip_wrapper_names(key).removeprefix("model."): value for key, value in weights.items()}
    if f"{_HEAD}.weight" not in weights:
        raise CuratorError("it is not an NII LFCC-LCNN-LSTM")
    names = _map_trunk_names() | {_HEAD: "head", "m_conf.0.0": "branch.0", "m_conf.0.2": "branch.2"}
    state = {}
    for key, value in weights.items():
        module_name, _, tensor_name = key.rpartition(".")
        if lstm := re.fullmatch(r"m_before_pooling\.0\.(\d)\.l_blstm", module_name):
            state["lstm." + tensor_name.replace("_l0", f"_l{lstm[1]}")] = value
        elif module_name in names:
            state[f"{names[module_name]}.{tensor_name}"] = value
        elif module_name == "m_angle.0":
            state["centres"] = value
        elif module_name.startswith(("m_transform", "m_before_pooling", "m_conf")):
            state[key] = value  # an unknown layer must fail the load, not be dropped
    if len(state["head.weight"]) == 1:  # one logit s becomes (-s/2, s/2)
        state |= {name: torch.cat([-state[name], state[name]]) / 2 for name in ("head.weight", "head.bias")}
    try:
        head = "am-softmax" if "centres" in state else "softmax"
        return Lcnn.from_saved({"head": head, "branch": "branch.0.weight" in state}, state)
    except RuntimeError as error:
        raise CuratorError(
            f"its layers are not those of the LFCC-LCNN-LSTM ({str(error).splitlines()[1].strip()[:200]})"
        ) from error

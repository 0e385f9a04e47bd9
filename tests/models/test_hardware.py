"""Device selection, and recovery from faults of a GPU, which are injected."""

import numpy as np
import pytest
import torch

from curator import CuratorError
from curator.models import hardware
from curator.models.base import Extractor
from kit.gpu import use_gpu

pytestmark = pytest.mark.filterwarnings("ignore:.*CUDA is not available")


class MemoryLimitedExtractor(Extractor):
    def __init__(self, max_batch_size):
        super().__init__()
        self.max_batch_size = max_batch_size
        self.register_buffer("scale", torch.tensor(2.0))

    def forward(self, wave):
        if len(wave) > self.max_batch_size:
            raise torch.OutOfMemoryError
        return {"embedding": self.scale * wave[:, :1]}


def test_batch_is_halved_until_it_fits():
    waves = [np.full(10, index, np.float32) for index in range(7)]
    with use_gpu():
        assert MemoryLimitedExtractor(2).to("cuda").infer(waves)["embedding"][:, 0].tolist() == list(range(0, 14, 2))
        with pytest.raises(CuratorError, match="too little free memory for one clip"):
            MemoryLimitedExtractor(0).to("cuda").infer(waves)


@pytest.fixture
def one_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(hardware, "_find_device_problem", hardware._find_device_problem.__wrapped__)


def test_auto_skips_a_card_without_kernels(one_gpu, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch, "ones", fail)
    assert hardware.select_device("auto").type == "cpu"
    with pytest.raises(CuratorError, match=r"no kernel image.*--device cpu"):
        hardware.select_device("cuda")


def test_selecting_a_gpu_disables_tf32(one_gpu, monkeypatch):
    monkeypatch.setattr(hardware, "_find_device_problem", lambda _: None)
    torch.set_float32_matmul_precision("high")
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32", raising=False)  # the setting of torch 2.9 and later
    hardware.select_device("cuda")
    assert not torch.backends.cuda.matmul.allow_tf32 and not torch.backends.cudnn.allow_tf32

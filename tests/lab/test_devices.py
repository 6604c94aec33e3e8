import pytest
import torch

from rgpr_lab.experiments import devices


def test_an_absent_device_is_refused():
    assert devices.choose_device("cpu") == torch.device("cpu")
    for name in ("cuda:99", "gpu"):
        with pytest.raises(ValueError, match="not available.*cpu"):
            devices.choose_device(name)


def test_a_card_that_torch_counts_but_cannot_use_is_passed_over(monkeypatch):
    def ones(*shape, device):
        raise RuntimeError("The NVIDIA driver on your system is too old.\nMore text.")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", ones)
    with pytest.warns(UserWarning, match="using the CPU, since cuda does not work: The NVIDIA"):
        assert devices.choose_device("auto") == torch.device("cpu")
    with pytest.raises(ValueError, match="too old. Update the driver.*device cpu"):
        devices.choose_device("cuda")


def test_on_cuda_an_operation_that_cannot_be_repeated_only_warns(monkeypatch):
    monkeypatch.setattr(devices, "available_device", torch.device)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    try:
        devices.choose_device("cuda")
        with pytest.warns(UserWarning, match="deterministic"):
            torch.zeros(3).put_(torch.tensor([0, 0]), torch.ones(2))
    finally:
        torch.use_deterministic_algorithms(False)

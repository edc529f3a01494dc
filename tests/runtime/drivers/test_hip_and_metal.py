"""HIP's and Metal's drivers, on reports in the form of IREE's. No AMD or Apple GPU takes part."""

import pytest

import rudac as rd
from rudac.runtime.drivers.hip import HipDriver
from rudac.runtime.drivers.metal import MetalDriver
from rudac.runtime.interop import torch_tensors
from tests.support.devices import registered


class Reports:
    """It stands for IREE's driver."""

    def __init__(self, *reports):
        self._reports = reports

    def query_available_devices(self):
        return [{"device_id": at, "name": f"card {at}", "path": f"GPU-{at}"} for at in range(len(self._reports))]

    def dump_device_info(self, device_id):
        return self._reports[device_id]


def reporting(driver, *reports):
    return registered(type(driver.__name__, (driver,), {"hal_driver": Reports(*reports)})())


def amd(*names):
    return reporting(HipDriver, *(f"\n- gpu-compute-capability: 9.4\n- gpu-arch-name: {name}\n" for name in names))


def test_hip_keeps_the_numbers_of_the_cards_that_it_has_code_for():
    with amd("gfx1036", "gfx942:sramecc+:xnack-", "gfx1100"):
        found = {device.name: str(device.machine) for device in rd.devices() if device.driver == "hip"}
        assert found == {"hip:1": "hip:gfx942", "hip:2": "hip:gfx1100"}
        with pytest.raises(rd.DeviceError, match="gfx1036"):
            rd.device("hip:0")


def test_the_tensors_of_rocms_torch_are_on_hip(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.version, "hip", "6.4")
    with amd("gfx90a", "gfx942"):
        assert torch_tensors._layout.__wrapped__(torch.float32, (2,), (1,), 1).device.name == "hip:1"


def test_metal_takes_apples_own_gpus_with_their_limits():
    with reporting(MetalDriver, "- gpu-family: apple8(a15/m2) metal3\n- max-buffer-size: 1024MB"):
        assert rd.device("metal").machine.buffer_bytes == 1 << 30
    with reporting(MetalDriver, "- gpu-family: metal3\n"), pytest.raises(rd.DeviceError, match="from the M1 on"):
        rd.device("metal")

import os
import tempfile

import pytest
import torch
from hypothesis import settings

os.environ.pop("HF_HUB_ETAG_TIMEOUT", None)  # read when the library is imported, and meant for a real Hub
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")
torch.set_num_threads(1)  # the workers share the cores, and the size of a long input's pieces follows the threads

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=15)
settings.load_profile("seeded")

GPU = "cuda" if HAS_GPU else "cpu"
BACKENDS = [("torch", "cpu"), ("numba", "cpu"), ("triton", GPU)] + [("torch", "cuda")] * HAS_GPU


def pytest_runtest_setup(item):
    torch.manual_seed(0)  # for a module's fixtures, which come before those of the test
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=BACKENDS, ids="-".join)
def device(request, monkeypatch):
    """Run the test once on each backend, and give it that backend's device. Without a GPU, Triton is interpreted."""
    name, device_type = request.param
    if name == "triton":
        pytest.importorskip("triton")
    monkeypatch.setenv("TRICORE_BACKEND", name)
    return torch.empty(0, device=device_type).device


def pytest_configure(config):
    """Keep what the libraries cache out of the user's home, and keep them off the network."""
    home = tempfile.TemporaryDirectory()
    config.add_cleanup(home.cleanup)
    os.environ |= {"HF_HOME": home.name, "HF_HUB_OFFLINE": "1", "TRICORE_CACHE": os.path.join(home.name, "tricore")}

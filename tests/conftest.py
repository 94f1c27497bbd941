import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from support import ROOT

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", choices=("cpu", "cuda"), default="cpu")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A worker takes a file at a time. One takes all that need SLURM, first, as they take long."""
    items.sort(key=lambda item: "slurm" not in item.fixturenames)
    for item in items:
        group = "slurm" if "slurm" in item.fixturenames else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session")
def device(request):
    chosen = request.config.getoption("--device")
    if chosen == "cuda":
        import torch

        assert torch.cuda.is_available(), "the GPU tests need a CUDA device"
    return chosen


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory, device):
    """The folder of a small random model of some family, with its tokenizer."""
    from tiny import save_model

    made = {}

    def folder(family="qwen2"):
        if family not in made:
            made[family] = save_model(family, tmp_path_factory.mktemp(family), device)
        return made[family]

    return folder


@pytest.fixture(scope="session")
def sglang_python(device):
    python = Path(sys.executable) if device == "cuda" else ROOT / ".venv-sglang/bin/python"
    assert python.exists(), "SGLang is not installed; `make test` does that"
    return str(python)


@pytest.fixture(scope="session")
def slurm():
    """A real, private SLURM with pretend GPUs: partitions h800, h20, spot and cpu."""
    script, folder = (
        ROOT / "scripts/slurm_sandbox.sh",
        tempfile.mkdtemp(prefix="slurm-", dir="/tmp"),
    )
    subprocess.run([script, "up", folder], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", os.path.join(folder, "etc/slurm.conf"))
        yield
    subprocess.run([script, "down", folder], check=True)
    shutil.rmtree(folder)


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a tmpfs needs root")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)

import os

import pytest

os.environ |= {"OMP_NUM_THREADS": "1", "USE_HUB_KERNELS": "0"}
# Workers keep the memory that they free. Fresh pages for each large gradient take half their time.
os.environ |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
pytest.register_assert_rewrite("ranks", "training")


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    """Keeps the user's job records and settings files out of reach."""
    monkeypatch.setenv("OPWEAVE_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("TORCHXCONFIG", os.devnull)
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.chdir(tmp_path)

"""The pretrained model, in real processes."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import as_processes

SCRIPT = Path(__file__).with_name("distilgpt2.py")


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    """What one process computes. With every step's gradients, that is 3.6 GB."""
    folder = tmp_path_factory.mktemp("distilgpt2")
    try:
        subprocess.run([sys.executable, SCRIPT, folder], check=True)
        yield folder
    finally:
        shutil.rmtree(folder)


@pytest.mark.parametrize("ranks", [2, 3])
def test_losses_gradients_and_weights_equal_one_process(one_process, ranks):
    done = as_processes(ranks, SCRIPT, one_process)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("differs by") == ranks

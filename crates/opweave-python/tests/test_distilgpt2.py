"""The pretrained model, in real processes."""

from pathlib import Path

import pytest
from ranks import as_processes


@pytest.mark.parametrize("ranks", [2, 3])
def test_losses_gradients_and_weights_equal_one_process(ranks):
    done = as_processes(ranks, Path(__file__).with_name("distilgpt2.py"))
    print(done.stdout)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "differs by" in done.stdout

"""A dozen of the models that `cargo xtask models` trains, on ranks with different hash seeds."""

import subprocess
import sys
from pathlib import Path

import pytest

MODELS = [
    "gpt2",
    "llama",
    # It goes through its layer types in the order of a set.
    "gemma3_text",
    "mixtral",
    # Mamba and attention, dense layers and experts.
    "jamba",
    # Recurrent, without attention.
    "rwkv",
    # Its loss does not shift the labels.
    "trocr",
    "t5",
    "m2m_100",
    "modernbert",
    "vit",
    # Batch normalization.
    "resnet",
]


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    driver = Path(__file__).parent / "zoo" / "driver.py"
    folder = tmp_path_factory.mktemp("zoo")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(folder))
        command = [sys.executable, driver, "--verbose", *MODELS]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("model", MODELS)
def test_a_model_trains_as_in_one_process(done, model):
    lines = [line for line in done.stdout.splitlines() if line.split()[2:3] == [model]]
    assert [line.split()[0] for line in lines] == ["right"], "\n".join([*lines, done.stderr])


def test_the_exit_code(done):
    assert done.returncode == 0, done.stdout

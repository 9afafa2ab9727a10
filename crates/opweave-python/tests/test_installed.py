"""Installing into a new environment outside the checkout, and running the example there."""

import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PACKAGE = Path(__file__).parents[1]
ROOT = PACKAGE.parents[1]
EXAMPLE = ["finetune.py", "text.txt", "--steps=3"]
MODEL = "distilbert/distilgpt2"
LINES = ["The ferry leaves at seven.", "", "It rains."]


def run(*command, **options):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    options |= {"env": environment, "capture_output": True, "text": True}
    done = subprocess.run(command, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def install(what):
    """Returns the new environment's `bin`. It borrows torch and transformers from this one."""
    folder = Path("venv").absolute()
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", what)
    assert run(python, "-c", "import opweave; print(opweave.__file__)").startswith(str(folder))
    borrowed = "\n".join(path for path in sys.path if path.endswith("site-packages"))
    (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(borrowed)
    shutil.copy(PACKAGE / "examples/finetune.py", ".")
    Path("text.txt").write_text("\r\n".join(LINES), encoding="utf-8-sig")
    return folder / "bin"


@torch.no_grad()
def assert_trained(output):
    """Every weight of both ranks has moved, and the model predicts the text better for it."""
    assert len(re.findall(r"step \d: loss \d+\.\d+", output)) == 3
    model, tuned = map(AutoModelForCausalLM.from_pretrained, (MODEL, "tuned/model"))
    for name, weight in model.named_parameters():
        # One step of Adam moves a weight by the learning rate, and its decay by far less.
        assert (tuned.get_parameter(name) - weight).abs().max() > 5e-5, f"{name} has not learned"
    row = AutoTokenizer.from_pretrained("tuned/model")(LINES[0], return_tensors="pt").input_ids
    assert tuned(row, labels=row).loss < 0.9 * model(row, labels=row).loss
    shutil.rmtree("tuned")


def test_the_wheel_runs_the_example():
    tools = install(os.environ["TEST_WHEEL"])
    assert_trained(run(tools / "opweave", "run", "-n", "2", "--", tools / "python", *EXAMPLE))
    assert "succeeded" in run(tools / "opweave", "list")


def test_the_wheels_page_has_no_relative_links():
    with zipfile.ZipFile(os.environ["TEST_WHEEL"]) as wheel:
        [name] = (name for name in wheel.namelist() if name.endswith("/METADATA"))
        page = wheel.read(name).decode()
    assert "opweave run" in page
    assert not re.findall(r"\]\((?!https://).*?\)", page)


def test_a_git_url_runs_the_example_under_torchrun():
    # A repository of the files as they are now, committed or not.
    repository = Path("repository").absolute()
    run("git", "init", repository)
    git = ["git", f"--git-dir={repository}/.git", f"--work-tree={ROOT}"]
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "test")

    tools = install(f"git+{repository.as_uri()}")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    assert_trained(run(tools / "python", *torchrun, "--nproc-per-node=2", *EXAMPLE))
    assert run(tools / "opweave", "--version").startswith("opweave ")

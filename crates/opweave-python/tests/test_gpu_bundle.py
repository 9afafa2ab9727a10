"""The GPU tests, as far as they run without a GPU, so that none of its time goes on a typo."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

GPU = Path(__file__).with_name("gpu")


def run(folder, *args):
    """With only torch, as on the machine that they are for."""
    for name in ("numpy", "safetensors", "transformers", "pytest"):
        Path(f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    paths = os.pathsep.join([os.getcwd(), *map(os.path.abspath, sys.path)])
    command = [sys.executable, folder / "run.py", "--cpu", "--no-deadline", *args]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, check=False)
    return done.returncode, Path("gpu-report.md").read_text()


def test_every_case_passes_on_the_cpu():
    code, report = run(GPU)
    assert code == 0, report
    functions = ast.parse((GPU / "cases.py").read_text()).body
    functions = [one for one in functions if isinstance(one, ast.FunctionDef)]
    cases = [one.name for one in functions if ast.unparse(one.args) == "job"]
    assert cases and all(f"::{name} | ok" in report for name in cases), report
    assert all(f"\n| {row}, " in report for row in ("round trip", "all-reduce", "step")), report


def test_the_run_goes_on_past_a_failure():
    folder = shutil.copytree(GPU, Path("copy"))
    with (folder / "cases.py").open("a") as cases:
        cases.write("def slow_kernels(job):\n    assert job.rank == 0, 'as planned'\n")
    code, report = run(folder, "slow_kernels", "reductions")
    assert code == 1
    assert "slow_kernels | FAILED: rank 1 ended with code 1" in report
    assert "[1] AssertionError: as planned" in report
    assert "reductions | ok" in report

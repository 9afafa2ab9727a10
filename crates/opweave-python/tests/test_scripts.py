"""The programs in the manual."""

import re
from pathlib import Path

import pytest
from ranks import as_processes

TESTS = Path(__file__).parent
MANUAL = "".join(
    (TESTS.parents[2] / "docs" / page).read_text()
    for page in ("python.md", "long-runs.md", "moving.md")
)


@pytest.mark.parametrize(
    ("name", "ranks", "output"),
    [
        # Three steps on two ranks. Guessing among 256 tokens has a loss of 5.55.
        ("train.py", 2, r"^(\[[01]\] loss 5\.[56]\d*\n){6}$"),
        ("scratch.py", 2, r"^(\[[01]\] loss 5\.[56]\d*\n){2}$"),
        ("serve.py", 3, r"\[0\] 6\.0\n\[0\] 12\.0\n"),
        ("double.py", 3, r"\[0\] 42\n"),
        ("submit.py", 1, r"\[1\] hello from rank 1"),
    ],
)
def test_the_manuals_programs(name, ranks, output):
    Path(name).write_text(re.search(rf"```python\n(# {name}\n.*?)```", MANUAL, re.DOTALL)[1])
    done = as_processes(ranks, name)
    assert done.returncode == 0, done.stderr
    assert re.search(output, done.stdout), done.stdout


def test_the_readmes_lines():
    readme = (TESTS.parents[2] / "README.md").read_text()
    [lines] = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    assert lines in (TESTS.parent / "README.md").read_text()
    train = re.search(r"```python\n(# train.py\n.*?)```", MANUAL, re.DOTALL)[1]
    Path("readme.py").write_text(train[: train.index("pipe = ")] + lines + "print(loss)")
    done = as_processes(2, "readme.py")
    assert done.returncode == 0, done.stderr
    first, second = (float(line.split()[1]) for line in done.stdout.splitlines())
    assert 0 < first == second < 10


def test_the_guides_script_is_short():
    assert len((TESTS.parent / "examples/finetune.py").read_text().splitlines()) < 50

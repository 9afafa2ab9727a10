"""Trains Transformers' models, shrunk, as pipelines on two ranks beside one process.

Each is right, refused (with a SplitError or UsageError), failed (with another error) or wrong. A
model that does not train in one process is skipped. It uses whichever opweave Python imports.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import opweave
from catalog import KINDS, model_types

Report = dict[str, Any]

# From best to worst.
_VERDICTS = ("right", "skipped", "refused", "failed", "wrong")
_RIGHT_PERCENT = 97
_START_SECONDS = 300
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONWARNINGS": "ignore",
    "TRANSFORMERS_VERBOSITY": "error",
}
# Gives each rank a hash seed of its own: `sh -c _SEEDED FIRST_SEED COMMAND...`.
_SEEDED = 'PYTHONHASHSEED=$(($0 + RANK)) exec "$@"'


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    os.environ |= _ENVIRONMENT
    kinds = ["causal"] if args.peer else [args.kind] if args.kind else list(KINDS)
    known = [(kind, model_type) for kind in kinds for model_type in model_types(kind)]
    if unknown := set(args.types) - {model_type for _, model_type in known}:
        parser.error(f"no model of these kinds has the type {', '.join(sorted(unknown))}")
    models = [model for model in known if not args.types or model[1] in args.types]

    totals: dict[str, Counter[str]] = {}
    for (kind, model_type), report in zip(models, _reports(models, args), strict=True):
        totals.setdefault(kind, Counter())[report["verdict"]] += 1
        line = f"{report['verdict']:8}{kind:8}{model_type:28}{report['why']}"
        print(line.rstrip(), flush=True)
    total = sum(totals.values(), Counter[str]())
    print()
    for name, counts in (totals | {"all": total}).items():
        each = ", ".join(f"{counts[verdict]} {verdict}" for verdict in _VERDICTS)
        print(f"{name}: {counts.total()} models, {each}")
    # The peer is only counted.
    return 0 if args.peer or all(map(_passes, [total, totals.get("causal", total)])) else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("types", nargs="*", metavar="MODEL_TYPE", help="such as llama; all by default")
    which = parser.add_mutually_exclusive_group().add_argument
    which("--kind", choices=KINDS, help="only models of this kind")
    which("--peer", action="store_true", help="try PyTorch's own tracer on the causal models")
    add("--measure", action="store_true", help="split by measurement, within the least memory")
    add("--seed", type=int, default=1, help="the hash seed of rank 0; rank 1 has the next")
    add("--timeout", type=float, default=120, help="seconds for one model")
    add("--verbose", action="store_true", help="show the ranks' output, with tracebacks")
    return parser


def _passes(counts: Counter[str]) -> bool:
    tried = counts.total() - counts["skipped"]
    return not counts["wrong"] and 0 < tried * _RIGHT_PERCENT <= counts["right"] * 100


def _reports(models: list[tuple[str, str]], args: argparse.Namespace) -> Iterator[Report]:
    """One for each model. Imports are slow, so a job takes models until its ranks lose step."""
    left = ["/".join(model) for model in models]
    while left:
        with tempfile.TemporaryDirectory() as folder:
            for report in _job(Path(folder), list(left), args):
                del left[0]
                yield report


def _job(folder: Path, models: list[str], args: argparse.Namespace) -> Iterator[Report]:
    os.environ["OPWEAVE_STATE_DIR"] = str(folder / "state")
    files = [folder / str(rank) for rank in range(1 if args.peer else 2)]
    for file in files:
        file.touch()
    worker = [sys.executable, str(Path(__file__).with_name("worker.py")), str(folder)]
    judge = "peer" if args.peer else "measured" if args.measure else "opweave"
    command = ["sh", "-c", _SEEDED, str(args.seed), *worker, judge]
    role = opweave.Role([*command, *models], replicas=len(files))
    job = opweave.launch(opweave.JobSpec(role, name="zoo", on="local"))
    verbose = True
    try:
        if len(_await_line(job, files, 0, _START_SECONDS)) < len(files):
            sys.exit(f"the ranks did not start: {job.poll()}")
        verbose = args.verbose
        for line in range(1, len(models) + 1):
            reports = _await_line(job, files, line, args.timeout)
            in_step = len(reports) == len(files)
            if not in_step:
                status = job.poll()
                why = str(status) if status.done else f"no result in {args.timeout:.0f} s"
                reports.append({"verdict": "failed", "why": why})
            yield _merged(reports)
            endings = {(one.get("error"), one.get("step")) for one in reports}
            if not in_step or len(endings) > 1 or any(one.get("lost") for one in reports):
                return
    finally:
        job.terminate(grace=1)
        if verbose:
            sys.stderr.buffer.writelines(chunk.data for chunk in job.logs())


def _await_line(
    job: opweave.JobHandle, files: list[Path], line: int, seconds: float
) -> list[Report]:
    """That line of each rank that writes it in time."""
    deadline = time.monotonic() + seconds
    while True:
        over = job.poll().done or time.monotonic() > deadline
        # What follows the last newline is unfinished.
        written = [file.read_bytes().split(b"\n")[:-1] for file in files]
        reports = [json.loads(lines[line]) for lines in written if len(lines) > line]
        if over or len(reports) == len(files):
            return reports
        time.sleep(0.2)


def _merged(reports: list[Report]) -> Report:
    """The worst report, and of those a cause rather than its fallout."""
    worst = max(reports, key=lambda one: (_VERDICTS.index(one["verdict"]), not one.get("lost")))
    held = {name for one in reports for name in one.get("held", ())}
    if worst["verdict"] == "right" and (lacking := set(worst.get("trained", ())) - held):
        return {"verdict": "wrong", "why": f"no rank holds {min(lacking)}"}
    return worst


if __name__ == "__main__":
    sys.exit(main())

"""One rank: `worker.py FOLDER JUDGE KIND/TYPE...` adds a line to `FOLDER/RANK` for each model."""

from __future__ import annotations

import json
import os
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import opweave
import peer
import reference
import shrink
from opweave.torch import MemoryLimitError, Pipeline, SplitError, measure
from torch import nn, no_grad

Report = dict[str, Any]


def main(folder: str, judge: str, *models: str) -> None:
    with Path(folder, os.environ["RANK"]).open("a", buffering=1) as reports:
        print(json.dumps({"verdict": "started"}), file=reports)
        for model in models:
            print(json.dumps(_report(judge, *model.split("/"))), file=reports)


def _report(judge: str, kind: str, model_type: str) -> Report:
    try:
        model = shrink.build(kind, model_type)
        split, steps = reference.train(kind, model)
    except Exception as error:
        return {"verdict": "skipped", "why": _first_line(error)}
    if judge == "peer":
        return _by_peer(model, split, steps[0])

    report: Report = {"verdict": "right", "why": "", "split": split}
    try:
        options = _measured(model, steps[0].batch) if judge == "measured" else {"split": [split]}
        _by_pipeline(model, options, steps, report)
    except Exception as error:
        traceback.print_exc()
        refused = isinstance(error, SplitError | opweave.UsageError)
        report["error"] = type(error).__name__
        # The other rank may be anywhere by now.
        report["lost"] = isinstance(error, opweave.PeerError | opweave.WaitTimeout)
        # A later error does not make up for a wrong step.
        if report["verdict"] == "right":
            report["verdict"] = "refused" if refused else "failed"
            report["why"] = f"{report.get('step', 'setup')}: {_first_line(error)}"
    return report


def _measured(model: nn.Module, batch: dict) -> dict:
    """With so little memory that nearly all is recomputed that can be."""
    measurement = measure(model, batch)
    memory = max((roomy := measurement.report(2)).peak_memory + roomy.check_memory)
    with suppress(MemoryLimitError):
        while measurement.report(2, memory=memory * 0.98):
            memory *= 0.98
    return {"example": batch, "schedule": "auto", "memory": memory}


def _by_pipeline(
    model: nn.Module, options: dict, steps: list[reference.Step], report: Report
) -> None:
    """Takes every step even after a wrong one, since the other rank may have seen nothing wrong."""
    report["trained"] = sorted({name for step in steps for name in step.gradients})
    with Pipeline(model, loss=lambda output, _: output.loss, **options) as pipe:
        report["split"] = ", ".join(pipe.split)
        if pipe.measurement:
            report["split"] += f" ({len(pipe.report().recomputed)} recomputed)"
        for step in steps:
            report["step"] = step.name
            with no_grad():
                for name, weight in pipe.named_parameters():
                    weight.copy_(step.weights[name])
                    weight.grad = None
            inputs = {name: value for name, value in step.batch.items() if name != "labels"}
            loss = pipe.step(inputs, labels=step.batch["labels"])
            held = {name: weight.grad for name, weight in pipe.named_parameters()}
            if difference := step.difference(loss, held.items()):
                report["verdict"] = "wrong"
                report["why"] = report["why"] or f"{step.name}: {difference}"
        report["held"] = list(held)


def _by_peer(model: nn.Module, split: str, step: reference.Step) -> Report:
    try:
        stages = peer.trace(model, split, step.batch)
    except Exception as error:
        traceback.print_exc()
        return {"verdict": "refused", "why": _first_line(error.__cause__ or error)}
    try:
        difference = step.difference(*peer.step(stages, model, step.batch))
    except Exception as error:
        traceback.print_exc()
        return {"verdict": "failed", "why": _first_line(error)}
    return {"verdict": "wrong" if difference else "right", "why": difference or ""}


def _first_line(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).strip().splitlines()] or [""]
    # After a colon, the cause is on the next line.
    return " ".join([f"{type(error).__name__}:", *lines[: 1 + lines[0].endswith(":")]])


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The batch's loss and metrics, from the records of all its microbatches in all copies."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any

import torch

from opweave._errors import UsageError
from opweave.torch._attempt import Attempt
from opweave.torch._batch import Batch, Part
from opweave.torch._errors import CutError
from opweave.torch._terms import Formula, Term
from opweave.torch._weighing import Record, Weigher, Weighting, correction

# The weights that a copy has used, and the microbatches that had to go without. None if it is idle.
Share = tuple[Weighting | None, list[Record]] | None

# Beyond this tolerance, rounding may well decide which class has the highest score.
_COARSE = 1e-3


def weigh(attempt: Attempt, others: Sequence[Share] = ()) -> None:
    """Fills in the attempt's loss, metrics and corrections, if the weigher knows how."""
    records, weigher = list(attempt.records.values()), attempt.weigher
    if torch.is_grad_enabled() and not any(one.whole.terms[0].has_gradient for one in records):
        raise UsageError("the loss does not depend on any weight that requires a gradient")
    exact = attempt.exact = weigher.weigh(records)
    if exact is None:
        return
    if attempt.is_own and weigher.is_guess(exact, records):
        raise CutError(
            "the copies' losses cannot be added up: it cannot be seen what they are a mean over",
            hint="say what with `count`, or pass `per_microbatch=True` to go by their rows",
        )
    attempt.loss = exact.loss
    if not attempt.steady and not _weigh_metrics(attempt, records):
        return
    shares = [(attempt.weighting, attempt.missed), *others]
    found = [_correction(share, exact, records) for share in shares]
    attempt.corrections = [] if None in found else [one or 1.0 for one in found]


def learn_metrics(
    weigher: Weigher, joined: Record, parts: Sequence[Record], tolerance: float
) -> str | None:
    """In a check. Returns the name of one that does not add up."""
    for name, whole in joined.metrics.items():
        apart = [part.metrics[name] for part in parts if name in part.metrics]
        # Counts of hits, as in an accuracy, are then taken to add up as their kind does.
        is_rough = tolerance > _COARSE and all(map(_is_count, whole.formula.terms))
        if not weigher.of_metric(name).learn(
            whole, apart or [whole], 1e9 if is_rough else tolerance
        ):
            return name
    return None


def odd_metric(name: str) -> CutError:
    return CutError(
        f"the metric `{name}` of a batch cannot be worked out from its microbatches",
        hint="make it of tensors' means and sums over all rows, and arithmetic on those, as in "
        "`hits.sum() / mask.sum()`. Call `item()` last, if at all. For any other, use `predict`",
    )


def different_batches(attempt: Attempt) -> UsageError:
    if attempt.is_own:
        return UsageError(
            "the ranks of one copy were given different batches",
            hint="choose the batch by `pipe.copy_index`, and not by the rank",
        )
    return UsageError(
        "the ranks were given different batches, but each needs the same one",
        hint="seed every rank alike, and use no DistributedSampler. For a batch for each copy, "
        "pass `own_batch=True`",
    )


def tell(attempt: Attempt, copy: int) -> str:
    """What a copy's last stage has found. Only the first copy's keeps its records."""
    if copy == 0:
        return ""
    records = {} if attempt.is_idle else attempt.records
    missed = [at for at, one in records.items() if any(one is other for other in attempt.missed)]
    written = [(at, _written(record)) for at, record in records.items()]
    attempt.records = {}
    return json.dumps((attempt.digest, written, attempt.weighting, missed))


def weigh_all(attempt: Attempt, told: Sequence[str]) -> str:
    """On the first copy's last stage. Returns what every rank is to `hear`."""
    records = {at * len(told): record for at, record in attempt.records.items()}
    shares: list[Share] = []
    for copy, (digest, written, used, missed) in enumerate(map(json.loads, told[1:]), start=1):
        if digest != attempt.digest and not attempt.is_own:
            attempt.refusal = different_batches(attempt)
        theirs = {at: _read(record) for at, record in written}
        records |= {at * len(told) + copy: record for at, record in theirs.items()}
        share = used and Weighting(*used), [theirs[at] for at in missed]
        shares.append(share if theirs else None)
    # Only this rank's own records hold the formulas' operations.
    if 0 in records and not attempt.is_spoiled:
        attempt.records = dict(sorted(records.items()))
        try:
            weigh(attempt, shares)
        except UsageError as refusal:
            attempt.refusal = refusal
    return json.dumps((attempt.exact, attempt.corrections))


def hear(attempt: Attempt, verdict: str) -> None:
    exact, attempt.corrections = json.loads(verdict)
    attempt.exact = exact and Weighting(*exact)


def _correction(share: Share, exact: Weighting, records: Sequence[Record]) -> float | None:
    if share is None or not torch.is_grad_enabled():
        return 1.0
    used, missed = share
    is_whole = used is not None and all(map(exact.leaves_out, missed))
    return correction(used, exact, records) if used is not None and is_whole else None


def _weigh_metrics(attempt: Attempt, records: Sequence[Record]) -> bool:
    """Says whether the rules of all are known."""
    if len(names := {frozenset(record.metrics) for record in records}) > 1:
        odd = min(frozenset.union(*names) - frozenset.intersection(*names))
        raise UsageError(f"`loss` returns the metric `{odd}` for only some of the microbatches")
    for name in records[0].metrics:
        weigher, own = attempt.weigher.of_metric(name), [one.metrics[name] for one in records]
        if (weighting := weigher.weigh(own)) is None:
            return False
        if weigher.is_guess(weighting, own):
            raise odd_metric(name)
        attempt.metrics[name] = weighting.loss
    return True


def _is_count(term: Term) -> bool:
    total = term.value * term.count
    is_whole = not math.isfinite(total) or abs(total - round(total)) < 0.01 * max(1, total)
    return term.kind in ("mean", "sum") and not (term.has_gradient or term.is_loss) and is_whole


def _written(record: Record) -> Any:
    formulas = [
        (
            one.shape,
            [(t.kind, t.value, t.count, t.is_loss, t.routed, t.has_gradient) for t in one.terms],
        )
        for one in (record.formula, record.whole)
    ]
    count = record.count(record.part) if record.count else None
    metrics = {name: _written(metric) for name, metric in record.metrics.items()}
    return record.part.rows, formulas, record.labels, record.tallies, count, metrics


def _read(written: Any) -> Record:
    rows, formulas, labels, tallies, count, metrics = written
    formula, whole = (
        Formula(shape, [Term(*one) for one in terms], {}) for shape, terms in formulas
    )
    counter = None if count is None else lambda _: count
    beside = {name: _read(metric) for name, metric in metrics.items()}
    return Record(Part(Batch((), {}), rows, []), formula, whole, labels, tallies, counter, beside)

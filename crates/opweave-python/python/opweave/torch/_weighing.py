"""How the microbatches' terms add up to the batch's, and so how much each one's gradient weighs.

The weights depend on totals, such as the batch's number of labels. Those are known only when the
last microbatch has run, and by then most backward passes are over. So they use an estimate from the
first microbatch. If it is off by one factor for all terms, as it is for any loss with one divisor,
the gradients are corrected at the end. Otherwise the step is run again with the true weights.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from opweave.torch._batch import Part
from opweave.torch._terms import Formula, Term, Terms

Count = Callable[[Part], float]

# The ways in which a term of each kind may add up, the likeliest first. With `sum` the batch's term
# is the sum of the microbatches'. The others name what it is their mean over: see `Record.basis`.
_RULES = {
    "mean": ("own", "rows", "labels", "tally"),
    "sum": ("sum", "rows", "labels", "tally"),
    "number": ("rows", "sum"),
    "other": ("count", "rows", "labels", "tally", "sum"),
}
# The operation that made a term does not tell which of these it keeps to.
_GUESSES, _SAME_WEIGHT = ("rows", "labels", "tally"), 0.01
# An estimate that is further off could overflow, or vanish, in half precision.
_FURTHEST = 16.0


@dataclass(slots=True)
class Record:
    """What the last stage has seen of one microbatch's loss."""

    part: Part
    formula: Formula
    whole: Formula
    # How many its losses over classes counted, and the sums that look like counts.
    labels: float | None
    tallies: list[float]
    count: Count | None
    # The same of each number that the loss function has returned beside it.
    metrics: dict[str, Record] = field(default_factory=dict)

    def forget_graph(self) -> None:
        for metric in self.metrics.values():
            metric.forget_graph()
        for term in (*self.formula.terms, *self.whole.terms):
            term.root = None

    def in_shape(self, shape: str) -> Formula:
        return self.formula if shape else self.whole

    def basis(self, rule: str, term: Term) -> float:
        """What `term` is weighted by."""
        if term.routed:
            return 0.0
        if rule in ("sum", "own", "rows"):
            return 1.0 if rule == "sum" else term.count if rule == "own" else self.part.rows
        if rule == "count":
            return self.count(self.part) if self.count else math.nan
        basis = self.labels if rule == "labels" else next(reversed(self.tallies), None)
        # A loss may return early, with 0, when there is nothing to count.
        return basis if basis is not None else 0.0 if term.value == 0 else math.nan


class Weighting(NamedTuple):
    """The gradient of a microbatch's term is its basis times its factor."""

    shape: str
    rules: list[str]
    factors: list[float]
    loss: float

    def roots(self, record: Record, sign: float) -> list[tuple[Any, torch.Tensor]] | None:
        """Where gradients go in for this microbatch, and how large they are."""
        if self.shape not in ("", record.formula.shape):
            return None
        roots = []
        terms = record.in_shape(self.shape).terms
        for term, rule, factor in zip(terms, self.rules, self.factors, strict=True):
            if term.root is not None:
                edge, like = term.root
                weight = sign * factor * record.basis(rule, term)
                # torch's means over nothing have a gradient of 0, but what else is NaN has none.
                if weight or term.kind == "mean" or math.isfinite(term.value):
                    roots.append((edge, like.full(weight)))
        return roots

    def leaves_out(self, record: Record) -> bool:
        """Whether a microbatch has nothing that counts."""
        pairs = zip(record.in_shape(self.shape).terms, self.rules, strict=True)
        return not any(term.has_gradient and record.basis(rule, term) for term, rule in pairs)


class Rival(NamedTuple):
    """Another rule for a term, and by how much each microbatch's share would be smaller."""

    shape: str
    at: int
    rule: str
    gaps: list[float]


class Weigher:
    """For one kind of batch: the rules that each term has kept to, by the shape of its formula."""

    def __init__(self, fixed: str | None) -> None:
        self.rules: dict[str, list[list[str]]] = {"": [[fixed]]} if fixed else {}
        self._fixed = fixed
        self._metrics: dict[str, Weigher] = {}

    def of_metric(self, name: str) -> Weigher:
        return self._metrics.setdefault(name, Weigher(self._fixed))

    def known(self) -> str:
        """For `adopt`, on another rank."""
        return json.dumps((self.rules, {name: one.rules for name, one in self._metrics.items()}))

    def adopt(self, known: str) -> None:
        self.rules, metrics = json.loads(known)
        for name, rules in metrics.items():
            self.of_metric(name).rules = rules

    def is_guess(self, weighting: Weighting, records: Sequence[Record]) -> bool:
        """Whether it rests on nothing but the values that checks happen to have seen."""
        columns = zip(*(record.in_shape(weighting.shape).terms for record in records), strict=True)
        return not self._fixed and any(
            rule in _GUESSES and terms[0].kind in ("other", "number") and not terms[0].routed
            for rule, terms in zip(weighting.rules, columns, strict=True)
            if len({repr(term.value) for term in terms}) > 1
        )

    def weigh(self, records: Sequence[Record], times: float = 1.0) -> Weighting | None:
        """For a batch of these microbatches, each `times` over. `None` if no rules are known."""
        if len(records) == 1 and times == 1 and not any(t.routed for t in records[0].formula.terms):
            return Weighting("", ["sum"], [1.0], records[0].whole.terms[0].value)
        if not self._knows(shape := self._shape_of(records)):
            return None
        rules = [candidates[0] for candidates in self.rules[shape]]
        totals = [_total(rule, records, shape, at, times) for at, rule in enumerate(rules)]
        loss, slopes = records[0].in_shape(shape).evaluate([value for value, _ in totals])
        factors = [s / by if by else 0.0 for s, (_, by) in zip(slopes, totals, strict=True)]
        return Weighting(shape, rules, factors, loss)

    def rivals(self, records: Sequence[Record]) -> Iterator[Rival]:
        """Rules that the values could not rule out, and that would weigh these otherwise."""
        shape = self._shape_of(records)
        for at, (first, *others) in enumerate(self.rules[shape] if self._knows(shape) else ()):
            terms = [record.in_shape(shape).terms[at] for record in records]
            for rule in others if first in _GUESSES and terms[0].has_gradient else ():
                ours, theirs = (_shares(one, records, terms) for one in (first, rule))
                gaps = [one - other for one, other in zip(ours, theirs, strict=True)]
                if rule in _GUESSES and max(gaps) * len(gaps) > _SAME_WEIGHT:
                    yield Rival(shape, at, rule, gaps)

    def prefer(self, rival: Rival) -> None:
        self.drop(rival)
        self.rules[rival.shape][rival.at].insert(0, rival.rule)

    def drop(self, rival: Rival) -> None:
        self.rules[rival.shape][rival.at].remove(rival.rule)

    def is_bare_sum(self, formula: Formula) -> bool:
        """`loss` is to return a mean. So a sum has to be asked for, or it may be an oversight."""
        rules = self.rules.get(formula.shape)
        is_bare = formula.shape.startswith("sum") and len(formula.nodes) == 1
        return is_bare and not formula.terms[0].is_loss and bool(rules and rules[0][:1] == ["sum"])

    def estimate(self, first: Record, times: float) -> Weighting | None:
        """As if the whole batch were like this microbatch, unless it has nothing to go by."""
        weighting = self.weigh([first], times)
        if weighting is None or times == 1:
            return weighting
        pairs = zip(first.in_shape(weighting.shape).terms, weighting.rules, strict=True)
        is_typical = all(term.routed or first.basis(rule, term) > 0 for term, rule in pairs)
        return weighting if is_typical and all(map(math.isfinite, weighting.factors)) else None

    def learn(self, joined: Record, parts: Sequence[Record], tolerance: float) -> bool:
        """Keeps the rules by which `parts` add up to `joined`. Says whether any are left."""
        shape = joined.formula.shape
        shapes = [shape, ""] if all(one.formula.shape == shape for one in parts) else [""]
        for part in parts:
            if part.formula.shape not in shapes:
                self.rules.pop(part.formula.shape, None)
        found = False
        for one in dict.fromkeys(shapes):
            # `count` is asked only where the formula does not tell.
            rules = self._narrowed(one, joined, parts, tolerance, asks=not found)
            if rules is None:
                continue
            # A term that has broken all rules stays so, even if later microbatches would pass.
            self.rules[one], found = rules, found or all(rules)
            # Taken as one, the loss would hide a small term that does not add up.
            pairs = zip(joined.in_shape(one).terms, rules, strict=True)
            if one and any(not kept and term.kind != "number" for term, kept in pairs):
                return False
        return found

    def _shape_of(self, records: Sequence[Record]) -> str:
        shape = records[0].formula.shape
        is_shared = all(record.formula.shape == shape for record in records)
        return shape if is_shared and self._knows(shape) else ""

    def _knows(self, shape: str) -> bool:
        return shape in self.rules and all(self.rules[shape])

    def _narrowed(
        self, shape: str, joined: Record, parts: Sequence[Record], tolerance: float, asks: bool
    ) -> list[list[str]] | None:
        formula, rules = joined.in_shape(shape), []
        for at, term in enumerate(formula.terms):
            own = [part.in_shape(shape).terms[at] for part in parts]
            if term.routed:
                rules.append([_rule_of_routed(term, own, bool(joined.labels), tolerance)])
                continue
            known = self.rules[shape][at] if shape in self.rules else _RULES[term.kind]
            varies = term.has_gradient or len({one.value for one in own}) > 1
            known = [rule for rule in known if rule != "count" or (asks and varies)]
            kept = _fitting(known, term, parts, shape, at, tolerance)
            if not kept and asks:
                kept = _fitting(["count"], term, parts, shape, at, tolerance)
            rules.append(kept)
        return rules if _holds(formula, joined, tolerance) else None


def record_of(part: Part, terms: Terms, result: Any, count: Count | None) -> Record:
    """`result` is the loss, a pair of it and a dict of metrics, or a dict with it as `loss`."""
    loss, named = result, {}
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
        loss, named = result[0], dict(result[1])
    elif isinstance(result, Mapping) and "loss" in result:
        loss, named = result["loss"], {key: result[key] for key in result if key != "loss"}
    formula, whole = terms.formulas(loss)
    metrics = {str(name): terms.of_metric(name, value) for name, value in named.items()}
    aside = {at for one, _ in metrics.values() if one.shape for at in one.nodes}
    aside -= formula.nodes.keys() if formula.shape else set()
    # A balance loss is only ever an addition to the loss that the model learns from.
    learns = whole.terms[0].has_gradient
    main = (term for term in formula.terms if term.is_loss or not term.routed)
    has_main = any(term.kind != "number" and term.has_gradient == learns for term in main)
    for term in formula.terms:
        term.routed &= has_main and not term.is_loss
    tallies = [
        node.value
        for at, node in enumerate(terms.nodes)
        if isinstance(node, Term) and node.kind == "sum" and not node.has_gradient
        if node.value.is_integer() and at not in aside
    ]
    # A count that Python has made is most likely the loss's last number, its divisor.
    tallies = tallies or [term.value for term in formula.terms if term.kind == "number"][-1:]
    labels = sum(terms.labels) if terms.labels else None
    beside = {name: Record(part, *both, labels, tallies, count) for name, both in metrics.items()}
    return Record(part, formula, whole, labels, tallies, count, beside)


def correction(used: Weighting, true: Weighting, records: Sequence[Record]) -> float | None:
    """What gradients that were weighted by `used` are to be multiplied by, if one number does."""
    if (used.shape, used.rules) != (true.shape, true.rules):
        return None
    ratios = []
    terms = records[0].in_shape(true.shape).terms
    for term, ours, right in zip(terms, used.factors, true.factors, strict=True):
        if term.has_gradient and (ours or right):
            is_same = ours == right or (ours != ours and right != right)
            ratios.append(1.0 if is_same else right / ours if ours else math.inf)
    ratio = ratios[0] if ratios else 1.0
    is_one = all(math.isclose(one, ratio, rel_tol=1e-6) for one in ratios)
    if not is_one or not 1 / _FURTHEST <= ratio <= _FURTHEST:
        return None
    return ratio if abs(ratio - 1) > 1e-9 else 1.0


def _fitting(
    rules: list[str], term: Term, parts: Sequence[Record], shape: str, at: int, tolerance: float
) -> list[str]:
    """Those of `rules` by which the terms of `parts` add up to `term`."""
    totals = {rule: _total(rule, parts, shape, at)[0] for rule in rules}
    if not math.isfinite(term.value):
        return sorted(rules, key=lambda rule: rule == "count" and parts[0].count is None)
    values = (term.value, *(part.in_shape(shape).terms[at].value for part in parts))
    # A mean of numbers around 1 may come to nothing but rounding.
    allowed = tolerance * max(map(abs, filter(math.isfinite, values))) + 10 * tolerance**2
    errors = {rule: abs(total - term.value) for rule, total in totals.items()}
    kept = [rule for rule in rules if errors[rule] <= allowed]
    if kept and term.kind == "other":
        # Nothing but the values tells here, so a clearly better fit comes first.
        good = 4 * min(errors[rule] for rule in kept) + allowed / 100
        kept.sort(key=lambda rule: errors[rule] > good)
    return kept


def _rule_of_routed(term: Term, parts: Sequence[Term], has_labels: bool, tolerance: float) -> str:
    """A plain sum or mean over the tokens adds up as ever. A balance loss goes by its labels."""
    if term.kind == "mean" and term.count == sum(one.count for one in parts):
        return "own"
    if term.value and math.isclose(term.value, sum(one.value for one in parts), rel_tol=tolerance):
        return "sum"
    return "labels" if has_labels else "rows"


def _shares(rule: str, records: Sequence[Record], terms: Sequence[Term]) -> list[float]:
    bases = [record.basis(rule, term) for record, term in zip(records, terms, strict=True)]
    return [basis / (sum(bases) or 1) for basis in bases]


def _total(
    rule: str, records: Sequence[Record], shape: str, at: int, times: float = 1.0
) -> tuple[float, float]:
    """The batch's term, and what the microbatches' were divided by for it."""
    terms = [record.in_shape(shape).terms[at] for record in records]
    if terms[0].routed:
        return 0.0, 0.0
    bases = [record.basis(rule, term) for record, term in zip(records, terms, strict=True)]
    # The mean over nothing is not a number, and must not spoil the others.
    total = sum(basis * term.value for basis, term in zip(bases, terms, strict=True) if basis)
    if rule == "sum":
        return total * times, 1.0
    if terms[0].kind == "number" and all(term.value == terms[0].value for term in terms):
        return terms[0].value, 1.0
    return total / sum(bases) if sum(bases) else math.nan, sum(bases) * times


def _holds(formula: Formula, record: Record, tolerance: float) -> bool:
    """Whether working out the formula gives the loss that it was taken from."""
    try:
        loss, _ = formula.evaluate([term.value for term in formula.terms])
    except Exception:
        return False
    actual = record.whole.terms[0].value
    return not abs(loss - actual) > tolerance * max(abs(actual), abs(formula.terms[0].value))

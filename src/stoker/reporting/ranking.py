"""Ranks runs by their validation scores. Only runs that were scored alike, on the same data, share a ranking."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from stoker.reporting.history import RunHistory, best_scores, label, number, scores_in
from stoker.runtime import console
from stoker.runtime.run_folder import Criterion

MOST_SCORES = 5


class Ranking(NamedTuple):
    criterion: Criterion
    names: list[str]
    """Of the runs, the best first."""


def rankings(runs: Mapping[str, RunHistory]) -> Iterator[Ranking]:
    """The largest group of runs that have a criterion in common, then the largest among the others, and so on."""
    left = {name: _criteria(history) for name, history in runs.items()}
    while common := Counter(criterion for own in left.values() for criterion in own).most_common(1):
        [(criterion, count)] = common
        if count < 2:
            return
        scores = {name: best_scores(runs[name].summary)[criterion.score] for name in left if criterion in left[name]}
        yield Ranking(criterion, sorted(scores, key=scores.__getitem__, reverse=criterion.mode == "max"))
        left = {name: own for name, own in left.items() if name not in scores}


def ranking_lines(runs: Mapping[str, RunHistory]) -> list[str]:
    """A table for each ranking, and one of the runs that are in none."""
    lines = []
    unranked = dict(runs)
    for (score, mode, _), names in rankings(runs):
        ranked = {name: unranked.pop(name) for name in names}
        lines += [f"Ranked by {label(score)} on the validation data:", *_table(ranked, score)]
        first, second = (best_scores(ranked[name].summary) for name in names[:2])
        low, high = first.get("intervals", {}).get(score, (first[score], first[score]))
        if second[score] >= low if mode == "max" else second[score] <= high:
            lines.append(f"  The lead of {names[0]} over {names[1]} may be chance.")
        lines.append("")
    if unranked:
        lines += ["Not ranked, since no other run is known to have been scored alike on the same data:"]
        lines += [*_table(unranked, None), ""]
    return lines


def _criteria(history: RunHistory) -> list[Criterion]:
    """A run that names none, as one in progress, goes by its loss."""
    fingerprints = history.config.get("fingerprints", {})
    criteria = [Criterion(*own) for own in history.summary.get("criteria", ())]
    if not criteria and fingerprints.get("val") not in (None, "", "none"):
        criteria = [Criterion.on_validation("loss", "min", history.config["job"], fingerprints)]
    return [criterion for criterion in criteria if best_scores(history.summary).get(criterion.score) is not None]


def _table(runs: Mapping[str, RunHistory], ranked_by: str | None) -> list[str]:
    evaluations = {name: best_scores(history.summary) for name, history in runs.items()}
    every = [ranked_by, *(score for own in evaluations.values() for score in scores_in(own))]
    scores = list(dict.fromkeys(filter(None, every)))[:MOST_SCORES]
    rows = [["", "run", *map(label, scores), "time", "status"]]
    for rank, (name, own) in enumerate(evaluations.items(), 1):
        history = runs[name]
        spelt = console.score if history.is_of_a_command else lambda _, value: number(value)
        cells = ["" if own.get(score) is None else spelt(score, own[score]) for score in scores]
        if ranked_by and (interval := console.interval(ranked_by, own)):
            cells[0] += f" ({interval})"
        rows.append([str(rank) if ranked_by else "", name, *cells, console.duration(history.seconds), history.status])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]

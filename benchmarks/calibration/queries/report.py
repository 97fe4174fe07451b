"""Evaluate trial records, which `run_trial` describes, and format the report.

A *figure* is one query result. Its *error ratio* is its distance from the reference value, less the error of
that value, divided by the figure's own stated error.
"""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from ..metrics import MAX_ERROR_RATIO, MIN_QUANTITIES_PER_EXCEEDANCE
from .selection import REFERENCE_RTOL

# The goal for the fraction of proper problems of which any spelling is not fitted.
MAX_REFUSAL_RATE = 0.01
# The maximum length of an error message in the report.
MAX_MESSAGE_LENGTH = 200


class Figure(NamedTuple):
    kind: str
    method: str  # the inference method of the fit
    error_ratio: float
    has_precise_reference: bool  # whether the error of the reference is below the stated error


@dataclass
class Findings:
    """The figures of a set of trials, and one line for each defect."""

    figures: list[Figure] = field(default_factory=list)
    pair_count: int = 0  # pairs of figures for one query from two spellings
    large_errors: list[str] = field(default_factory=list)
    disagreements: list[str] = field(default_factory=list)
    improper_answers: list[str] = field(default_factory=list)
    fit_failures: list[str] = field(default_factory=list)
    query_failures: list[str] = field(default_factory=list)
    crashes: list[str] = field(default_factory=list)  # exceptions other than `PosterioriError`
    refused_seeds: set[int] = field(default_factory=set)


def compute_error_ratio(difference, slack, stated_error):
    """Return (|difference| - slack) / stated_error, at least 0, or infinity if either is NaN."""
    if not math.isfinite(difference) or math.isnan(stated_error):
        return math.inf
    excess = abs(difference) - slack
    return 0.0 if excess <= 0 else excess / stated_error if stated_error > 0 else math.inf


def _format_fit(record, fit):
    return f"seed {record['seed']} ({record['generator']}, {record['stress']}; {fit['variant']}, unit {fit['unit']:g})"


def _format_result(result):
    return f"{result['value']:.10g} ± {result['error']:.2g}"


def _add_failure(findings, lines, location, failure):
    line = f"{location}: {failure['status']}: {failure['message'][:MAX_MESSAGE_LENGTH]}"
    (findings.crashes if failure["status"] == "crashed" else lines).append(line)


def _evaluate_fit(findings, record, fit):
    location = _format_fit(record, fit)
    if not record["is_proper"]:
        if "failure" not in fit:
            findings.improper_answers.append(f"{location}: answered by {fit['method']}")
        elif fit["failure"]["status"] != "refused":
            _add_failure(findings, findings.improper_answers, location, fit["failure"])
    elif "failure" in fit:
        findings.refused_seeds.add(record["seed"])
        _add_failure(findings, findings.fit_failures, location, fit["failure"])
    for query, result in zip(record["queries"], fit.get("results", [])):
        if "failure" in result:
            _add_failure(findings, findings.query_failures, f"{location} {query['query']}", result["failure"])
            continue
        ratio = compute_error_ratio(result["value"] - query["expected"], query["error"], result["error"])
        findings.figures.append(Figure(query["kind"], fit["method"], ratio, query["error"] <= result["error"]))
        if ratio >= MAX_ERROR_RATIO:
            findings.large_errors.append(
                f"{location} {query['query']}: {_format_result(result)} after {fit['method']}, "
                f"expected {query['expected']:.10g} ± {query['error']:.2g}, ratio {ratio:.3g}"
            )


def _compare_spellings(findings, record, first_fit, second_fit):
    """Record the figures that differ by `MAX_ERROR_RATIO` times the root sum of squares of their errors."""
    for query, first, second in zip(record["queries"], first_fit.get("results", []), second_fit.get("results", [])):
        if "failure" in first or "failure" in second:
            continue
        findings.pair_count += 1
        rounding_error = REFERENCE_RTOL * abs(query["expected"])  # A change of unit rounds the data.
        joint_error = math.hypot(first["error"], second["error"])
        if compute_error_ratio(first["value"] - second["value"], rounding_error, joint_error) >= MAX_ERROR_RATIO:
            findings.disagreements.append(
                f"{_format_fit(record, second_fit)} {query['query']}: {_format_result(second)}, "
                f"but {_format_result(first)} as {first_fit['variant']}, unit {first_fit['unit']:g}"
            )


def judge_records(records):
    findings = Findings()
    for record in records:
        for fit in record["fits"]:
            _evaluate_fit(findings, record, fit)
        for pair in itertools.combinations(record["fits"], 2):
            _compare_spellings(findings, record, *pair)
    return findings


def find_missed_goals(records):
    """Return a message for each goal that the trials miss."""
    findings = judge_records(records)
    exceedance_count = sum(figure.error_ratio > 1 for figure in findings.figures)
    proper_count = sum(record["is_proper"] for record in records)
    is_missed = {
        f"the stated error was exceeded for more than 1 figure in {MIN_QUANTITIES_PER_EXCEEDANCE}": (
            exceedance_count * MIN_QUANTITIES_PER_EXCEEDANCE > len(findings.figures)
        ),
        f"the stated error was exceeded by a factor of {MAX_ERROR_RATIO} or more": findings.large_errors,
        "two spellings disagree": findings.disagreements,
        "an improper posterior was not refused": findings.improper_answers,
        f"{MAX_REFUSAL_RATE:.0%} or more of the proper posteriors were refused": (
            len(findings.refused_seeds) >= MAX_REFUSAL_RATE * max(proper_count, 1)
        ),
        "an exception other than PosterioriError was raised": findings.crashes,
    }
    return [message for message, value in is_missed.items() if value]


def _format_table(figures):
    groups = defaultdict(list)
    for figure in figures:
        groups[figure.kind].append(figure.error_ratio)
    for figure in figures:
        groups[f"after a fit by {figure.method}"].append(figure.error_ratio)
    for figure in figures:
        groups["all"].append(figure.error_ratio)
    yield "| Query | Figures | Error exceeded | Exceeded threefold | Worst ratio |"
    yield "|---|--:|--:|--:|--:|"
    for name, ratios in groups.items():
        exceedance_count = sum(ratio > 1 for ratio in ratios)
        yield (
            f"| {name} | {len(ratios):,} | {exceedance_count} ({exceedance_count / len(ratios):.2%}) | "
            f"{sum(ratio >= MAX_ERROR_RATIO for ratio in ratios)} | {max(ratios):.2g} |"
        )


def format_report(records):
    """Yield the lines of the report, as Markdown."""
    findings = judge_records(records)
    proper_count = sum(record["is_proper"] for record in records)
    yield from _format_table(findings.figures)
    yield (
        f"\n{len(records)} models, of which {len(records) - proper_count} are improper, with up to "
        f"{max(record['latent_count'] for record in records)} latent variables; "
        f"{sum(len(record['fits']) for record in records)} fits; {findings.pair_count:,} pairs of respelled figures"
    )
    yield f"Proper models with a spelling that was not fitted: {len(findings.refused_seeds)} of {proper_count}"
    imprecise_count = sum(not figure.has_precise_reference for figure in findings.figures)
    yield f"Figures checked only to the reference's error, which exceeds their own: {imprecise_count:,}"
    yield (
        f"CPU time: {sum(record['seconds'] for record in records):.0f} s, "
        f"of which {sum(record['reference_seconds'] for record in records):.0f} s for the references"
    )
    sections = {
        "Errors exceeded threefold": findings.large_errors,
        "Respellings that disagree": findings.disagreements,
        "Improper posteriors not refused": findings.improper_answers,
        "Proper posteriors refused": findings.fit_failures,
        "Queries refused": findings.query_failures,
        "Other exceptions": findings.crashes,
    }
    for title, lines in sections.items():
        yield f"\n{title}: {len(lines)}"
        yield from (f"- {line}" for line in lines)

"""Summarize trial records: coverage of the stated error, simulation-based calibration (SBC), and missed goals.

An error ratio is the actual error of a posterior mean or sd, divided by the error that the library stated.
`run_trial` describes the records.
"""

from collections import Counter
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import stats

SAMPLING_METHODS = ("importance", "nuts")
METHODS = ("exact", "quadrature", *SAMPLING_METHODS)
MAX_REFERENCE_ERROR_RATIO = 0.34  # A reference is usable if its error is at most about a third of the stated error.
MAX_UNLISTED_ERROR_RATIO = 2  # The report lists each model that has a larger error ratio.
LEGENDRE_DEGREE = 4  # Neyman's smooth test of this order detects errors in location, scale, skewness and kurtosis.

# The calibration goals that docs/calibration.md states; `find_missed_goals` checks them.
MIN_MODELS_PER_METHOD = 100
MIN_QUANTITIES_PER_EXCEEDANCE = 20
MAX_ERROR_RATIO = 3
MIN_UNIFORMITY_P_VALUE = 0.01
MAX_FAILURE_RATE = 0.02


class Summary(NamedTuple):
    """The statistics of a set of trials. A quantity is one posterior mean or sd."""

    model_count: int
    forced_method_count: int  # models fitted with an explicit `method=`
    quantity_count: int
    unchecked_count: int  # quantities with no sufficiently accurate reference
    exceedance_count: int  # quantities whose error ratio is above 1
    max_error_ratio: float
    rank_count: int
    single_rank_p_value: float  # Kolmogorov-Smirnov test of one SBC rank per model
    pooled_p_value: float  # smooth test of all SBC ranks


def has_usable_reference(record):
    return "errors" in record and record["reference_error"] <= MAX_REFERENCE_ERROR_RATIO * record["stated_error"]


def compute_error_ratios(record):
    """Return the error ratios of a trial's non-constant quantities, or an empty array without a usable reference."""
    if not has_usable_reference(record):
        return np.zeros(0)
    ratios = np.array(record["errors"]) / record["stated_error"]
    return ratios[~np.isnan(ratios)]


def compute_pooled_p_value(ranks_by_model):
    """Return the p-value of Neyman's smooth test that the ranks are uniform, or NaN if there are too few models.

    The ranks of one model are dependent, so their Legendre polynomials are averaged within each model, and Hotelling's
    T-squared test is applied to those averages.
    """
    legendre_means = np.array(
        [
            np.polynomial.legendre.legvander(2 * np.array(ranks) - 1, LEGENDRE_DEGREE)[:, 1:].mean(0)
            for ranks in ranks_by_model
        ]
    )
    model_count, term_count = legendre_means.shape
    if model_count <= 2 * term_count:
        return np.nan
    grand_mean = legendre_means.mean(0)
    t_squared = model_count * grand_mean @ np.linalg.solve(np.cov(legendre_means.T), grand_mean)
    f_statistic = t_squared * (model_count - term_count) / (term_count * (model_count - 1))
    return float(stats.f.sf(f_statistic, term_count, model_count - term_count))


def summarize_records(records):
    error_ratios = np.concatenate([compute_error_ratios(record) for record in records])
    ranks_by_model = [record["ranks"] for record in records]
    return Summary(
        model_count=len(records),
        forced_method_count=sum(bool(record["forced_method"]) for record in records),
        quantity_count=len(error_ratios),
        unchecked_count=sum(2 * len(record["names"]) for record in records if not has_usable_reference(record)),
        exceedance_count=int((error_ratios > 1).sum()),
        max_error_ratio=float(error_ratios.max(initial=0)),
        rank_count=sum(map(len, ranks_by_model)),
        single_rank_p_value=float(stats.kstest([ranks[0] for ranks in ranks_by_model], "uniform").pvalue),
        pooled_p_value=compute_pooled_p_value(ranks_by_model),
    )


def summarize_by_method(records):
    """Return a `Summary` of the successful trials of each method that has any, and of all of them under "all"."""
    successes = [record for record in records if "failure" not in record]
    groups = {method: [record for record in successes if record["method"] == method] for method in METHODS}
    groups["all"] = successes
    return {method: summarize_records(group) for method, group in groups.items() if group}


def find_missed_goals(records, min_model_count=MIN_MODELS_PER_METHOD):
    """Return a message for each goal that the trials miss."""
    summaries = summarize_by_method(records)
    messages = [
        f"{method}: fewer than {min_model_count} models used this method"
        for method in METHODS
        if method not in summaries or summaries[method].model_count < min_model_count
    ]
    for method, summary in summaries.items():
        if summary.exceedance_count > summary.quantity_count / MIN_QUANTITIES_PER_EXCEEDANCE:
            messages.append(
                f"{method}: the stated error was exceeded for more than 1 quantity in {MIN_QUANTITIES_PER_EXCEEDANCE}"
            )
        if summary.max_error_ratio >= MAX_ERROR_RATIO:
            messages.append(f"{method}: the stated error was exceeded by a factor of {MAX_ERROR_RATIO} or more")
    if (
        summaries
        and min(summaries["all"].single_rank_p_value, summaries["all"].pooled_p_value) < MIN_UNIFORMITY_P_VALUE
    ):
        messages.append(
            f"the simulation-based calibration ranks are not uniform at the {MIN_UNIFORMITY_P_VALUE:.0%} level"
        )
    if sum("failure" in record for record in records) >= MAX_FAILURE_RATE * len(records):
        messages.append(f"{MAX_FAILURE_RATE:.0%} or more of the models raised an error or timed out")
    return messages


def _format_cross_check_table(records):
    """Yield a Markdown table of the differences between two engines, in units of their combined stated error."""
    yield "\n| Method | Second engine | Succeeded | Failed | Means and sds | Joint error exceeded | Worst ratio |"
    yield "|---|---|--:|--:|--:|--:|--:|"
    for method, second_method in product(METHODS, SAMPLING_METHODS):
        checks = [
            record["cross_check"]
            for record in records
            if "cross_check" in record
            and (record["method"], record["cross_check"]["method"]) == (method, second_method)
        ]
        successes = [check for check in checks if "differences" in check]
        if not successes:
            continue
        differences = np.concatenate([np.ravel(check["differences"]) for check in successes])
        differences = differences[~np.isnan(differences)]
        yield (
            f"| {method} | {second_method} | {len(successes):,} | {len(checks) - len(successes):,} | "
            f"{len(differences):,} | {(differences > 1).sum():,} | {differences.max():.2f} |"
        )


def format_report(records):
    """Yield the lines of the report, as Markdown."""
    yield "Coverage of the stated error, and simulation-based calibration (SBC)\n"
    yield (
        "| Method | Models | Forced by `method=` | Means and sds | Bound exceeded | Worst ratio | SBC ranks | "
        "p, single | p, pooled |"
    )
    yield "|---|--:|--:|--:|--:|--:|--:|--:|--:|"
    summaries = summarize_by_method(records)
    for method, summary in summaries.items():
        exceedance_rate = summary.exceedance_count / max(summary.quantity_count, 1)
        yield (
            f"| {method} | {summary.model_count} | {summary.forced_method_count} | {summary.quantity_count:,} | "
            f"{summary.exceedance_count} ({exceedance_rate:.2%}) | {summary.max_error_ratio:.2g} | "
            f"{summary.rank_count:,} | {summary.single_rank_p_value:.2f} | {summary.pooled_p_value:.2f} |"
        )
    yield from _format_cross_check_table(records)

    dimensions = [len(record["names"]) for record in records]
    scales = [record["scale"] for record in records]
    reference_counts = dict(Counter(record["reference"] for record in records if "reference" in record))
    unchecked_counts = {method: summary.unchecked_count for method, summary in summaries.items()}
    yield (
        f"\n{len(records)} models, {min(dimensions)} to {max(dimensions)} parameters, "
        f"scales {min(scales):g} to {max(scales):g}"
    )
    yield f"References: {reference_counts}"
    yield f"Means and sds without a sufficiently accurate reference: {unchecked_counts}"
    yield f"CPU time: {sum(sum(record['seconds'].values()) for record in records):.0f} s"
    for record in records:
        if "failure" in record:
            yield f"Failed: seed {record['seed']} ({record['generator']}): {' '.join(record['failure'].split())}"
        elif (max_ratio := compute_error_ratios(record).max(initial=0)) > MAX_UNLISTED_ERROR_RATIO:
            yield (
                f"Large error: seed {record['seed']} ({record['generator']}, {record['method']}): "
                f"{max_ratio:.3g} times the stated error"
            )

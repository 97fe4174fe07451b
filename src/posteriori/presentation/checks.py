"""Descriptions of a posterior predictive check, a leave-one-out score and a prior sensitivity analysis."""

from __future__ import annotations

import numpy as np

from posteriori.analysis.checking.loo import MAX_PARETO_K, LeaveOneOut
from posteriori.analysis.checking.predictive import WORST_ROW_STATISTIC, PredictiveCheck
from posteriori.analysis.checking.sensitivity import PriorInfluence, PriorSensitivity
from posteriori.presentation.description import Description
from posteriori.presentation.formatting import format_count, format_label, format_list, format_number
from posteriori.presentation.tables import Fact, OutputColumn, OutputTable

# Replicated quantiles are rounded to the width of their 95% interval divided by this number.
QUANTILE_DISPLAY_STEPS = 50
# Floor on the error used to round a prior sensitivity; limits it to two decimals.
MIN_SENSITIVITY_ERROR = 0.01


def describe_predictive_check(check: PredictiveCheck) -> Description:
    """Describe each test statistic with its replicated quantiles and posterior predictive p-values."""
    observed, lower, median, upper, lower_p_values, upper_p_values, error = np.array(list(check.statistics.values())).T
    with np.errstate(invalid="ignore"):
        interval_width = np.nan_to_num(upper - lower, posinf=0)
    columns = [
        OutputColumn("statistic", list(check.statistics), ""),
        OutputColumn("observed", observed, scale=10 * interval_width),
        OutputColumn("lower", lower, "replicated 2.5%", error=interval_width / QUANTILE_DISPLAY_STEPS),
        OutputColumn("median", median, error=interval_width / QUANTILE_DISPLAY_STEPS),
        OutputColumn("upper", upper, "97.5%", error=interval_width / QUANTILE_DISPLAY_STEPS),
        OutputColumn("below", lower_p_values, "P(at most)", error=np.minimum(error, lower_p_values / 3)),
        OutputColumn("above", upper_p_values, "P(at least)", error=np.minimum(error, upper_p_values / 3)),
        OutputColumn("error", error, output_kind="export"),
    ]
    verdict = (
        f"the model does not reproduce: {format_list(check.misfits)}" if check.misfits else "no statistic is extreme"
    )
    facts = [
        Fact("name", check.name),
        Fact("misfits", check.misfits, "verdict", verdict),
        Fact("replicates", check.replicate_count, "replicates", f"{check.replicate_count:,}"),
    ]
    notes = [f"The {WORST_ROW_STATISTIC} is the minimum log density of any row."] * (
        WORST_ROW_STATISTIC in check.statistics
    )
    return Description(
        f"Predictive check of {check.name}", facts, [OutputTable("statistics", columns)], notes, subject=check
    )


def describe_leave_one_out(loo: LeaveOneOut) -> Description:
    """Describe the LOO score, how it was computed, and the rows with the lowest scores."""
    refit_count = int(loo.counts[loo.refitted].sum())
    pareto_k = loo.pareto_k[~loo.refitted & (loo.counts > 0)]
    methods = [f"{format_count(refit_count, 'row')} refitted"] * bool(refit_count)
    if len(pareto_k):
        largest_k = max(pareto_k.max(), 0)
        methods.append(
            f"{loo.n - refit_count:,} reweighted, with Pareto k up to {largest_k:.2f} (limit {MAX_PARETO_K})"
        )
    standard_error = loo.standard_error
    facts = [
        Fact("names", loo.names),
        Fact(
            "score",
            loo.score,
            "score",
            f"{format_number(loo.score, loo.error, 10)} (log predictive density; higher is better)",
        ),
        Fact(
            "standard_error",
            standard_error,
            "standard error",
            f"{standard_error:.3g}" if np.isfinite(standard_error) else "",
        ),
        Fact("error", loo.error, "numerical error", f"{loo.error:.1g} (95% bound)"),
        Fact("rows", loo.n),
        Fact("refitted", refit_count, "method", "; ".join(methods)),
        Fact("pareto_k", pareto_k.max() if len(pareto_k) else None),
    ]
    scores = np.array(list(loo.worst.values()))
    columns = [
        OutputColumn("row", list(loo.worst), ""),
        OutputColumn("score", scores, scale=np.full(len(scores), 100.0)),
    ]
    return Description(
        f"Leave-one-out score of {format_list(loo.names)}", facts, [OutputTable("worst", columns, "Predicted worst")]
    )


def _format_element_name(influence: PriorInfluence) -> str:
    return influence.name + (
        f"[{', '.join(map(format_label, influence.element_index))}]" if influence.element_index else ""
    )


def _format_sensitivity_note(influence: PriorInfluence) -> str:
    if abs(influence.pull) >= abs(influence.share):
        effect = f"shifts it {'up' if influence.pull > 0 else 'down'} by about {abs(influence.pull):.1f} sd"
    else:
        effect = "largely determines its scale"
    prior_text = "its prior" if influence.prior == influence.name else f"the prior of {influence.prior}"
    name = _format_element_name(influence)
    return f"{name} is sensitive to {prior_text}, which {effect}. Try other plausible priors."


def describe_prior_sensitivity(sensitivity: PriorSensitivity) -> Description:
    """Describe the power-scaling sensitivity of each element, with a note for each finding."""
    influences = sensitivity.influences
    mean_shifts, precision_fractions, error = np.reshape(
        [(influence.pull, influence.share, influence.error) for influence in influences], (-1, 3)
    ).T
    columns = [
        OutputColumn("name", list(map(_format_element_name, influences)), ""),
        OutputColumn("pull", mean_shifts, "pull, in sds", error=np.maximum(error, MIN_SENSITIVITY_ERROR)),
        OutputColumn(
            "share", precision_fractions, "share of precision", error=np.maximum(error, MIN_SENSITIVITY_ERROR)
        ),
        OutputColumn("error", error, output_kind="export"),
        OutputColumn(
            "prior", [influence.prior if influence.is_sensitive else None for influence in influences], "sensitive to"
        ),
    ]
    notes = [
        _format_sensitivity_note(sensitivity[name])
        for name in dict.fromkeys(influence.name for influence in influences if influence.is_sensitive)
    ]
    notes += [
        f"{name} has posterior mass at its prior's bound of {' and '.join(map(format_number, bounds))}. "
        "Widen it if you can."
        for name, bounds in sensitivity.limits.items()
    ]
    notes += [f"No data inform {format_list(sensitivity.untouched)}: the posterior is the prior."] * bool(
        sensitivity.untouched
    )
    verdict = (
        f"sensitive to the prior: {format_list(sensitivity.leaning)}"
        if sensitivity.leaning
        else "no sign of sensitivity to the prior"
    )
    facts = [
        Fact("leaning", sensitivity.leaning, "verdict", verdict),
        Fact("limits", sensitivity.limits),
        Fact("skipped", sensitivity.skipped, "skipped (too large)", format_list(sensitivity.skipped)),
    ]
    return Description("Influence of the prior", facts, [OutputTable("influences", columns)], notes)

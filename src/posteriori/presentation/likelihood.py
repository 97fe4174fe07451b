"""Descriptions of a maximum-likelihood fit, a likelihood-ratio test and a comparison of models."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from posteriori.presentation.description import Description
from posteriori.presentation.formatting import MIN_DISPLAY_RELATIVE_ERROR, format_count, format_list, format_number
from posteriori.presentation.summary_statistics import format_element_names
from posteriori.presentation.tables import Fact, OutputColumn, OutputTable

if TYPE_CHECKING:
    from posteriori.analysis.decisions.comparison import Comparison, LikelihoodRatio
    from posteriori.analysis.likelihood.fit import MaximumLikelihood

# Observations per parameter below which a note warns that asymptotic intervals can be too narrow.
MIN_OBSERVATIONS_PER_PARAMETER = 30


def _build_estimate_table(fit: MaximumLikelihood, key: str, texts: Sequence[str], notes: list[str]) -> OutputTable:
    """Build the table of estimates, standard errors and 95% intervals. Append any irregularity to `notes`."""
    names = []
    rows = []
    for text in texts:
        estimate = fit.get_numeric_estimate(text)
        names += format_element_names(text, np.shape(estimate), fit.get_labels(text))
        if irregularity := fit.find_irregularity(text):
            notes.append(f"{text} has no standard error: {irregularity}.")
        uncertainty = [np.nan * estimate] * 3 if irregularity else [fit.standard_error[text], *fit.interval(text)]
        rows.append(np.reshape([estimate, *uncertainty], (4, -1)))
    table = np.hstack(rows)
    keys = ("estimate", "standard_error", "lower", "upper")
    headings = ("estimate", "standard error", "2.5%", "97.5%")
    scale = np.nan_to_num(table[1])
    columns = [
        OutputColumn(column_key, values, heading, scale=scale, missing_mask=np.isnan(values))
        for column_key, values, heading in zip(keys, table, headings)
    ]
    return OutputTable(key, [OutputColumn("name", names, ""), *columns], "" if key == "variables" else "Asked")


def describe_fit(fit: MaximumLikelihood, queries: Sequence[str] = ()) -> Description:
    """Describe a maximum-likelihood fit, with estimates of its parameters and of the expressions in `queries`."""
    observed_text = format_list(
        [f"{name} ({format_count(used_count, 'value')})" for name, (used_count, _) in fit.observed.items()]
    )
    counts = {
        name: {"used": used_count, "blank": missing_count} for name, (used_count, missing_count) in fit.observed.items()
    }
    dropped_row_count = fit.data_report.dropped_row_count
    notes = [*fit.data_report.notes, *filter(None, [fit.note])]
    facts = [
        Fact("observed", counts, "observed", observed_text),
        Fact("integrated", fit.integrated_names, "integrated out", format_list(fit.integrated_names)),
        Fact("unused", fit.data_report.unused_names, "unused", format_list(fit.data_report.unused_names)),
        Fact(
            "dropped_rows",
            dropped_row_count,
            "dropped",
            f"{format_count(dropped_row_count, 'row')} with a blank predictor" * bool(dropped_row_count),
        ),
        Fact("log_likelihood", fit.log_likelihood, "log likelihood", format_number(fit.log_likelihood)),
    ]
    expressions_by_table = {"variables": fit.parameters, "asked": queries}
    tables = [_build_estimate_table(fit, key, texts, notes) for key, texts in expressions_by_table.items() if texts]
    if (
        sum(used_count for used_count, _ in fit.observed.values())
        < MIN_OBSERVATIONS_PER_PARAMETER * fit.degrees_of_freedom
    ):
        notes.append("The intervals are for large samples; with few values they can be too narrow.")
    return Description("Maximum likelihood", facts, tables, notes).attach_subject(
        None, fit.plan.translator.parsed_model.source
    )


def describe_likelihood_ratio(test: LikelihoodRatio, names: Sequence[str] = ("small", "large")) -> Description:
    """Describe a likelihood-ratio test. `names` labels the nested model and the full model."""
    fits = test.small, test.large
    facts = [
        Fact("statistic", test.statistic, "statistic", format_number(test.statistic)),
        Fact("df", test.df, "degrees of freedom", str(test.df)),
        Fact("p_value", test.p_value, "p-value", f"{test.p_value:.4g}"),
    ]
    columns = [
        OutputColumn("model", list(names)),
        OutputColumn("parameters", np.array([fit.degrees_of_freedom for fit in fits], float)),
        OutputColumn("log_likelihood", np.array([fit.log_likelihood for fit in fits]), "log likelihood"),
    ]
    notes = ["The p-value is for large samples.", *filter(None, [test.note])]
    models = {name: fit.plan.translator.parsed_model.source for name, fit in zip(names, fits)}
    return Description("Likelihood-ratio test", facts, [OutputTable("models", columns)], notes, model_sources=models)


def describe_comparison(comparison: Comparison) -> Description:
    """Describe each model's posterior probability, log evidence and Bayes factor against the best model."""
    names = list(comparison.probability)
    best_name = comparison.best
    bayes_factors = [comparison.bayes_factor(name, best_name) for name in names]
    columns = [
        OutputColumn("model", list(map(str, names))),
        OutputColumn("prior", np.array(list(comparison.prior.values()))),
        *build_value_and_error_columns("probability", list(comparison.probability.values()), "probability"),
        *build_value_and_error_columns("log_evidence", list(comparison.log_evidence.values()), "log evidence"),
        *build_value_and_error_columns("bayes_factor", bayes_factors, "Bayes factor against the best"),
        OutputColumn("method", list(comparison.method.values())),
    ]
    facts = [
        Fact("best", str(best_name), "most probable", str(best_name)),
        Fact("error", comparison.error, "error", f"{comparison.error:.2g} at most in each probability"),
    ]
    return Description(
        "Models compared by their evidence",
        facts,
        [OutputTable("models", columns)],
        model_sources=comparison.model_sources,
    )


def build_value_and_error_columns(
    key: str, estimates: Sequence[float], heading: str, error: float | None = None
) -> list[OutputColumn]:
    """Return a column of values, displayed to at most six accurate digits, and a machine-readable column of errors.

    `error` is used for the estimates that have no `error` attribute.
    """
    values = np.array(estimates, float)
    errors = np.array([getattr(estimate, "error", error or 0.0) for estimate in estimates], float)
    display_errors = np.maximum(errors, MIN_DISPLAY_RELATIVE_ERROR * np.abs(np.nan_to_num(values, posinf=0, neginf=0)))
    return [
        OutputColumn(key, values, heading, error=display_errors),
        OutputColumn(f"{key}_error", errors, output_kind="export"),
    ]

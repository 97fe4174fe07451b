"""Descriptions of estimators, hypothesis tests and decisions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from posteriori.errors import InferenceError
from posteriori.presentation.description import Description
from posteriori.presentation.formatting import (
    MIN_DISPLAY_RELATIVE_ERROR,
    format_count,
    format_label,
    format_list,
    format_number,
)
from posteriori.presentation.likelihood import build_value_and_error_columns
from posteriori.presentation.summary_statistics import format_element_names, format_error_reason
from posteriori.presentation.tables import Fact, OutputColumn, OutputTable

if TYPE_CHECKING:
    from posteriori.analysis.decisions.bayes_action import Decision
    from posteriori.analysis.decisions.estimator import Estimator
    from posteriori.analysis.decisions.hypothesis_test import HypothesisTest

# Maximum number of terms in the printed formula of a linear estimator.
MAX_DISPLAYED_TERMS = 8


# Maps a column heading to the function that computes that column for an estimator.
EstimatorQueries = Mapping[str, Callable[["Estimator"], Any]]
# Rounding step of a decision threshold, relative to the resolution of the test statistic.
THRESHOLD_DISPLAY_RESOLUTION = 1e-4
# Floor on the error used to round the confusion matrix; limits it to six decimals.
MIN_PROBABILITY_ERROR = 1e-6


def _make_mse_query(at: Any, row_count: int) -> Callable[[Estimator], Any]:
    return lambda estimator: estimator.mse(at, row_count)


def _format_given_data(given: Sequence[str], row_count: int) -> str:
    return format_list(given) + (f" ({format_count(row_count, 'row')})" if row_count > 1 else "")


def _format_assignments(values: Mapping[str, Any]) -> str:
    return format_list([f"{name} = {format_label(value)}" for name, value in values.items()])


def _suggest_row_count(data: Mapping[str, Any]) -> str:
    row_count = max(len(np.atleast_1d(value)) for value in data.values())
    return f"Give one value for each row; if these are {row_count} rows, add --rows {row_count}."


def _build_linear_rule_facts(estimator: Estimator) -> list[Fact]:
    """Return the coefficients of a linear estimator, and for a scalar target its formula and correlation."""
    facts = [Fact("coefficients", estimator.coefficients), Fact("intercept", np.asarray(estimator.intercept).tolist())]
    if estimator.shape:
        return facts
    terms = [f"{format_number(slope)} {name}" for name, slope in estimator.terms.items()]
    formula = " + ".join(
        [
            *terms[:MAX_DISPLAYED_TERMS],
            *["..."] * (len(terms) > MAX_DISPLAYED_TERMS),
            format_number(estimator.intercept),
        ]
    )
    correlation = estimator.correlation
    return [
        *facts,
        Fact("", None, "linear rule", formula.replace("+ -", "- ")),
        Fact(
            "correlation",
            correlation,
            "correlation",
            f"{format_number(correlation)}, "
            f"so the error is {format_number(1 - correlation * correlation)} prior variances",
        ),
    ]


def _build_estimator_table(
    key: str, title: str, estimators: Sequence[Estimator], queries: EstimatorQueries, notes: list[str]
) -> OutputTable:
    """Build a table with one row per estimator and element. A failed query gives NaN and appends to `notes`."""
    element_names = format_element_names(estimators[0].target, estimators[0].shape, estimators[0].labels)
    columns = [OutputColumn("rule", [estimator.rule for estimator in estimators for _ in element_names])]
    columns += [OutputColumn("entry", element_names * len(estimators))] * bool(estimators[0].shape)
    index_column_count = len(columns)
    for heading, query in queries.items():
        values: list[float] = []
        for estimator in estimators:
            try:
                query_result = query(estimator)
            except InferenceError as failure:
                notes.append(f"For {estimator.rule}: {format_error_reason(failure)}")
                query_result = np.full(estimator.shape, np.nan)
            values += query_result.ravel().tolist() if estimator.shape else [query_result]
        error = max(estimator.max_reported_error for estimator in estimators) if estimators[0].shape else 0.0
        value_column, error_column = build_value_and_error_columns(
            heading.lower().replace(" ", "_"), values, heading, error
        )
        columns += [replace(value_column, missing_mask=np.isnan(value_column.values)), error_column]
    return OutputTable(key, columns, title, index_column_count)


def describe_estimators(
    estimators: Sequence[Estimator], at: Any = None, rows: Sequence[int] = (), data: Mapping[str, Any] | None = None
) -> Description:
    """Describe the mean squared error of `estimators`, averaged over the prior and the data.

    Further tables condition on the true values `at`, vary the sample size over `rows`, and apply them to `data`.
    """
    first_estimator = estimators[0]
    notes = [estimator.note for estimator in estimators if estimator.note]
    facts = [
        Fact("target", first_estimator.target),
        Fact("given", first_estimator.given),
        Fact("rows", first_estimator.rows),
    ]
    facts += [
        fact for estimator in estimators if estimator.rule == "linear" for fact in _build_linear_rule_facts(estimator)
    ]
    tables = [
        _build_estimator_table(
            "overall",
            "Averaged over the prior and the data",
            estimators,
            {"MSE": lambda estimator: estimator.mse()},
            notes,
        )
    ]
    for estimator in estimators if not notes and not first_estimator.shape else ():
        if estimator.rule == "lms" and np.isfinite(estimator.prior_variance):
            try:
                prior, explained, residual = (
                    format_number(variance, max(variance.error, MIN_DISPLAY_RELATIVE_ERROR * variance))
                    for variance in estimator.split
                )
            except InferenceError as failure:
                notes.append(f"For the variance of the LMS estimate: {format_error_reason(failure)}")
                continue
            text = f"{prior} before the data = {explained} of the LMS estimate + {residual} of its error"
            facts.append(Fact("variance", estimator.split._asdict(), "variance", text))
    queries: EstimatorQueries
    if at is not None:
        fixed_values = at if isinstance(at, Mapping) else {first_estimator.target: at}
        queries = {
            "bias": lambda estimator: estimator.bias(at),
            "variance": lambda estimator: estimator.variance(at),
            "MSE": lambda estimator: estimator.mse(at),
        }
        tables.append(
            _build_estimator_table("at", f"If {_format_assignments(fixed_values)}", estimators, queries, notes)
        )
    if rows:
        queries = {format_count(row_count, "row"): _make_mse_query(at, row_count) for row_count in rows}
        tables.append(_build_estimator_table("by_rows", "MSE against the number of rows", estimators, queries, notes))
    if data:
        queries = {
            "estimate": lambda estimator: estimator.compute_estimates(data),
            "MSE": lambda estimator: estimator.conditional_mse(data),
        }
        if np.shape(first_estimator.compute_estimates(data)) != first_estimator.shape:
            raise InferenceError("the rule is shown for one set of data at a time", fix=_suggest_row_count(data))
        tables.append(
            _build_estimator_table("applied", f"Given {_format_assignments(data)}", estimators, queries, notes)
        )
    methods = sorted({method for estimator in estimators for method in estimator.methods})
    error = max(estimator.max_reported_error for estimator in estimators)
    facts += [
        Fact("method", methods, "method", format_list(methods)),
        Fact("error", error, "error", f"{error:.2g} at most in each average" * bool(methods)),
    ]
    title = (
        f"Estimating {first_estimator.target} from {_format_given_data(first_estimator.given, first_estimator.rows)}"
    )
    description = Description(title, facts, tables, list(dict.fromkeys(notes)))
    return description.attach_subject(
        list(estimators), first_estimator.experiment.parsed_model.source, at=at, rows=rows
    )


def _build_region_table(test: HypothesisTest) -> OutputTable:
    """Build the table of the decision in each interval of the test statistic."""
    lower, upper, decisions = zip(*test.regions)
    columns = [OutputColumn("region", list(map(str, range(1, len(lower) + 1))), output_kind="export")]
    if test.outcomes:
        names = [format_list(test.outcomes[int(low) : int(high) + 1]) for low, high in zip(lower, upper)]
        columns.append(OutputColumn("outcomes", names, "if"))
    else:
        for key, bounds, heading in (
            ("lower", np.array(lower, float), "from"),
            ("upper", np.array(upper, float), "to"),
        ):
            resolution = THRESHOLD_DISPLAY_RESOLUTION * test.resolution  # used where six digits are too few
            needs_more_digits = (
                np.isfinite(bounds) & (bounds != np.rint(bounds)) & (1e-5 * np.abs(bounds) > 10 * resolution)
            )
            columns.append(OutputColumn(key, bounds, heading, error=np.where(needs_more_digits, resolution, 0.0)))
    columns.append(OutputColumn("decision", list(map(format_label, decisions)), "choose"))
    return OutputTable("regions", columns, f"Decision by {test.statistic}")


def _build_neyman_pearson_notes(test: HypothesisTest) -> list[str]:
    notes = ["It is the most powerful among likelihood-ratio threshold tests, and is not randomized."]
    if not test.confusion[:, 1].any():
        notes.append("This test never rejects: any threshold that does has too many false alarms. Allow more of them.")
    if test.is_composite:
        notes.append(
            "The false-alarm rate is averaged over the prior of the other latent variables; at some it is higher."
        )
    return notes


def describe_test(
    test: HypothesisTest, error: float | None = None, data: Mapping[str, Any] | None = None
) -> Description:
    """Describe a test's regions and error rates, the sample size that reaches `error`, and its decision for `data`."""
    names = list(map(format_label, test.values))
    tables = []
    notes = []
    rule = "the most probable value" if test.loss is None else "the minimum expected loss"
    rule = f"Neyman-Pearson, with false alarms at most {test.false_alarm:g}" if test.false_alarm else rule
    facts = [Fact("hypothesis", test.hypothesis), Fact("values", test.values), Fact("rule", rule, "rule", rule)]
    try:
        if test.statistic:
            facts += [Fact("statistic", test.statistic), Fact("thresholds", test.thresholds)]
            tables.append(_build_region_table(test))
        error_probability = test.error_probability()
        loss = test.expected_loss
        facts += [
            Fact(
                "error_probability",
                error_probability,
                "error probability",
                format_number(
                    error_probability, max(error_probability.error, MIN_DISPLAY_RELATIVE_ERROR * error_probability)
                ),
            ),
            Fact(
                "expected_loss",
                loss,
                "expected loss",
                format_number(loss, max(loss.error, MIN_DISPLAY_RELATIVE_ERROR * abs(loss))) * (test.loss is not None),
            ),
            Fact("method", test.method, "method", test.method),
            Fact("error", test.error, "error", f"{test.error:.2g} at most in each probability"),
        ]
        display_error = np.full(len(names), max(test.error, MIN_PROBABILITY_ERROR))
        choice_columns = [
            OutputColumn(f"choose {name}", column, error=display_error) for name, column in zip(names, test.confusion.T)
        ]
        tables.append(
            OutputTable("confusion", [OutputColumn("truth", names), *choice_columns], "Probability of each choice")
        )
        notes += _build_neyman_pearson_notes(test) if test.false_alarm else []
    except InferenceError as failure:
        notes.append(format_error_reason(failure))
    if error is not None:
        row_count = test.rows_needed(error)
        facts.append(
            Fact("rows_needed", row_count, "rows needed", f"{row_count:,} for an error probability of {error:g}")
        )
    if data:
        decision = test(data)
        conditional_error = test.error_probability(data)
        if np.ndim(conditional_error):
            raise InferenceError("the test is shown for one set of data at a time", fix=_suggest_row_count(data))
        text = f"{format_label(decision)} given {_format_assignments(data)}, "
        text += f"which is wrong with probability {format_number(conditional_error)}"
        facts.append(Fact("applied", {"decision": decision, "error_probability": conditional_error}, "decision", text))
    title = f"Testing {test.hypothesis} from {_format_given_data(test.given, test.rows)}"
    return Description(title, facts, tables, notes).attach_subject(test, test.experiment.parsed_model.source)


def append_decision(description: Description, decision: Decision) -> Description:
    """Return `description` with the Bayes action, the expected losses and the value of perfect information."""
    information_value = decision.value_of_information
    losses = decision.expected_loss
    text = format_number(
        information_value, max(information_value.error, MIN_DISPLAY_RELATIVE_ERROR * information_value)
    )
    facts = [
        Fact("action", str(decision.action), "best action", str(decision.action)),
        Fact(
            "value_of_information", information_value, "perfect information", f"would lower the expected loss by {text}"
        ),
    ]
    columns = [OutputColumn("action", list(map(str, losses))), OutputColumn("loss", list(decision.losses.values()))]
    table = OutputTable(
        "actions",
        [*columns, *build_value_and_error_columns("expected_loss", list(losses.values()), "expected loss")],
        "Actions",
    )
    tied_actions = format_list(list(map(str, decision.rivals)))
    notes = [f"The expected loss of {tied_actions} is within the numerical error of the minimum."] * bool(tied_actions)
    return replace(
        description,
        facts=[*description.facts, *facts],
        tables=[*description.tables, table],
        notes=[*description.notes, *notes],
    )


def describe_decision(decision: Decision) -> Description:
    return append_decision(
        Description("Decision").attach_subject(None, decision.posterior.planner.parsed_model.source), decision
    )

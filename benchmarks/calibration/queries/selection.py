"""Select the queries of a problem. Each has one formula for the library and one for the reference."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .problem import choose_option

# The relative rounding error of a reference value. Log densities are sums of terms of up to about 1e5 nats.
REFERENCE_RTOL = 1e-10
# The error of a reference mode, in posterior sds. A maximum is located only to the square root of the rounding error.
MODE_ERROR_SDS = 1e-5
# The tolerance for `map`, in posterior sds. It is fixed because `map` reports no error bound.
MAP_TOLERANCE_SDS = 1e-3
# The relative frequency with which a query is about the quantity "maximum", whose mode or tail can take ten seconds.
MAXIMUM_SELECTION_WEIGHT = 0.2


class Query(NamedTuple):
    """A query on a posterior. Its description and its results are in the unit of the reference."""

    kind: str
    description: str
    evaluate: Callable  # takes a posterior and its spelling, and returns the value and its stated error
    compute_expected: Callable  # takes a `Reference`
    reference_atol: float = 0.0


def _rescale_result(result, scale=1.0):
    """Return the value and the stated error of a result with one element, divided by `scale`."""
    return np.asarray(result, float).item() / scale, np.asarray(result.error, float).item() / scale


def _make_method_query(kind, key, method, *arguments, atol=0.0):
    """Return the query that calls the same `method` on the library's marginal and on the reference's."""

    def evaluate(posterior, spelling):
        scale = spelling.scales.get(key, 1.0)
        scaled_arguments = arguments if method == "ppf" else [argument * scale for argument in arguments]
        result = getattr(posterior[spelling.expressions[key]], method)(*scaled_arguments)
        return _rescale_result(result, {"pdf": 1 / scale, "pmf": 1, "cdf": 1, "sf": 1}.get(method, scale))

    def compute_expected(reference):
        return getattr(reference.marginals[key], method)(*arguments)

    return Query(kind, f"{key}.{method}({', '.join(map(repr, arguments))})", evaluate, compute_expected, atol)


def _make_threshold_query(kind, key, template, function, threshold):
    """Return the query for E[function(quantity - threshold)]. `template` is that expression in the model notation."""

    def evaluate(posterior, spelling):
        scale = spelling.scales.get(key, 1.0)
        text = template.format(f"({spelling.expressions[key]})", f"({threshold * scale})")
        if kind == "tail":
            return _rescale_result(posterior.prob(text))
        if kind == "decide":
            return _rescale_result(posterior.decide({"retain": text, "insure": scale}).expected_loss["retain"], scale)
        return _rescale_result(posterior[text].mean(), scale)

    def compute_expected(reference):
        return reference.marginals[key].compute_expectation(lambda x: function(x - threshold), threshold)

    call = {"tail": "prob", "decide": "decide"}.get(kind, "mean")
    return Query(kind, f"{call}({template.format(key, threshold)})", evaluate, compute_expected)


def _select_marginal_queries(rng, marginals):
    """Return one query of each kind, each about a random quantity."""
    queries = []
    weights = np.array([MAXIMUM_SELECTION_WEIGHT if key == "maximum" else 1.0 for key in marginals])
    for kind in ("mean", "sd", "cdf", "tail", "condition", "density", "quantile", "mode", "kink", "decide"):
        key = str(rng.choice(list(marginals), p=weights / weights.sum()))
        marginal = marginals[key]
        sd, central_threshold = marginal.std(), marginal.get_threshold(rng.uniform(0.02, 0.98))
        tail_mass = 10 ** -rng.uniform(2, 8)
        if kind in ("mean", "sd"):
            method = "mean" if kind == "mean" else "std"
            queries.append(_make_method_query("moment", key, method, atol=REFERENCE_RTOL * sd))
        elif kind == "cdf":
            queries.append(_make_method_query("cdf", key, "cdf", central_threshold))
        elif kind == "tail":
            threshold = marginal.get_threshold(1 - tail_mass) - marginal.is_discrete
            queries.append(_make_method_query(kind, key, "sf", threshold))
        elif kind == "condition":
            threshold = marginal.get_threshold(tail_mass)
            queries.append(_make_threshold_query("tail", key, "{} <= {}", lambda excess: excess <= 0, threshold))
        elif kind == "density":
            point = choose_option(rng, central_threshold, central_threshold, marginal.get_threshold(0.999))
            queries.append(_make_method_query(kind, key, "pmf" if marginal.is_discrete else "pdf", point))
        elif kind == "quantile":
            p = choose_option(rng, 0.001, 0.025, 0.25, 0.5, 0.9, 0.975, 0.999) + 1e-6 * marginal.is_discrete  # no ties
            queries.append(_make_method_query(kind, key, "ppf", p, atol=REFERENCE_RTOL * sd))
        elif kind == "mode":
            queries.append(_make_method_query(kind, key, "mode", atol=MODE_ERROR_SDS * sd))
        elif kind == "kink":
            queries.append(_make_threshold_query(kind, key, "abs({} - {})", np.abs, central_threshold))
        else:
            threshold = marginal.get_threshold(1 - tail_mass**0.7) - marginal.is_discrete
            queries.append(_make_threshold_query(kind, key, "max({} - {}, 0)", lambda x: np.maximum(x, 0), threshold))
    return queries


def _make_map_query(key, sd):
    def evaluate(posterior, spelling):
        name, index = re.fullmatch(r"(\w+)(?:\[(\d+)\])?", spelling.expressions[key]).groups()
        value = np.ravel(posterior.map()[name])[int(index or 0)]
        return float(value) / spelling.scales.get(key, 1.0), MAP_TOLERANCE_SDS * sd

    return Query("map", f"map()[{key}]", evaluate, lambda reference: reference.joint_mode[key], MODE_ERROR_SDS * sd)


def _make_joint_queries(problem):
    """Return the queries that are not about one quantity. The reference has None for those that do not apply."""

    def evaluate_evidence(posterior, spelling):
        return float(posterior.log_evidence + spelling.log_jacobian), float(posterior.log_evidence_error)

    def evaluate_prediction_mean(posterior, spelling):
        return _rescale_result(posterior.predict("y", spelling.new_row).mean(), spelling.scales.get("y", 1.0))

    def evaluate_prediction_cdf(posterior, spelling):
        threshold = problem.prediction_threshold * spelling.scales.get("y", 1.0)
        return _rescale_result(posterior.predict("y", spelling.new_row).cdf(threshold))

    def evaluate_condition(posterior, spelling):
        return _rescale_result(posterior.prob(problem.condition.format(**spelling.expressions)))

    cdf_description = f"predict(y).cdf({problem.prediction_threshold})"
    return [
        Query("evidence", "log_evidence", evaluate_evidence, lambda reference: reference.log_evidence, REFERENCE_RTOL),
        Query(
            "prediction",
            "predict(y).mean()",
            evaluate_prediction_mean,
            lambda reference: reference.prediction_mean,
            REFERENCE_RTOL,
        ),
        Query("prediction", cdf_description, evaluate_prediction_cdf, lambda reference: reference.prediction_cdf),
        Query(
            "maximum",
            f"prob({problem.condition})",
            evaluate_condition,
            lambda reference: reference.condition_probability,
        ),
    ]


def select_queries(rng, problem, reference):
    """Return the queries of `problem` for which `reference` has a value."""
    queries = _select_marginal_queries(rng, reference.marginals) + _make_joint_queries(problem)
    if maximum := reference.marginals.get("maximum"):
        queries.append(_make_method_query("maximum", "maximum", "mean", atol=REFERENCE_RTOL * maximum.std()))
    if reference.joint_mode:
        key = choose_option(rng, *reference.joint_mode)
        queries.append(_make_map_query(key, reference.marginals[key].std()))
    queries = {query.description: query for query in queries}.values()
    return [query for query in queries if np.isfinite(np.array(query.compute_expected(reference), float))]

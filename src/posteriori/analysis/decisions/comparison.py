"""Model comparison by marginal likelihood (Bayes factors) and by the likelihood-ratio test."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from posteriori.analysis.likelihood.fit import MaximumLikelihood
from posteriori.analysis.likelihood.nesting import classify_nesting
from posteriori.compiler.graph.elementwise import maximum
from posteriori.compiler.graph.node import Node
from posteriori.distributions import Censored, Distribution
from posteriori.errors import DataError, InferenceError, ModelError
from posteriori.inference.posterior.estimate import NamedResults
from posteriori.inference.posterior.posterior import Posterior
from posteriori.inference.queries.estimate import ValueWithError
from posteriori.modeling.problem.problem import ONE, ZERO


def check_comparable(
    observed: Mapping[Any, Mapping[str, tuple[int, int]]], fits: Mapping[Any, Posterior | MaximumLikelihood]
) -> None:
    """Raise unless the models observe the same values, with respect to the same base measure.

    `observed` holds each model's counts of used and missing values. `fits` omits the models with zero likelihood.
    """
    _check_same_data(observed)
    _check_same_base_measure(fits)


def _check_same_data(observed: Mapping[Any, Mapping[str, tuple[int, int]]]) -> None:
    """Raise DataError unless every model observes the same variables, with the same numbers of values."""
    (first_name, first_counts), *other_models = observed.items()
    if not first_counts:
        raise DataError("nothing is observed, so there is nothing to compare the models on", fix="Give the data.")

    def format_counts(value_counts: Mapping[str, tuple[int, int]]) -> str:
        return (
            ", ".join(f"{name} ({used_count} values)" for name, (used_count, _) in sorted(value_counts.items()))
            or "nothing"
        )

    for name, counts in other_models:
        if format_counts(counts) != format_counts(first_counts):
            raise DataError(
                f"the models do not explain the same data: {first_name} observes {format_counts(first_counts)}, "
                f"and {name} observes {format_counts(counts)}",
                fix="Give each observed column a distribution in every model, and use the same rows.",
            )


def _check_same_base_measure(fits: Mapping[Any, Posterior | MaximumLikelihood]) -> None:
    """Raise ModelError if one model has a probability mass where another has a density.

    The ratio of the two would depend on the units of the data.
    """
    (first_name, first_counts), *other_models = ((name, _count_point_mass_values(fit)) for name, fit in fits.items())
    for name, counts in other_models:
        for column in first_counts:
            if column in counts and counts[column] != first_counts[column]:
                raise ModelError(
                    f"{column} is discrete in one of {first_name} and {name} and continuous in the other, "
                    "wholly or in some rows, and a probability cannot be compared with a density",
                    fix="Use a discrete distribution in both, or a continuous one in both, with the same point masses "
                    "and censoring.",
                )


def _count_point_mass_values(fit: Posterior | MaximumLikelihood) -> dict[str, float]:
    """Count the values of each observed variable that have a probability mass; infinity means all of them.

    A variable is omitted if the count depends on a latent variable.
    """
    counts = {}
    for observation in fit.plan.translator.observations:
        indicator = (
            _build_point_mass_indicator(observation.distribution, observation.value)
            if observation.distribution
            else ONE
        )
        if indicator.scalar_value is not None:
            counts[observation.name] = math.inf if indicator.scalar_value else 0.0
        elif not indicator.placeholders and fit.binding.has_rows:
            is_point_mass, weight = np.broadcast_arrays(*fit.binding.data.evaluate_all([indicator, observation.weight]))
            counts[observation.name] = (
                math.inf if is_point_mass[weight > 0].all() else float((is_point_mass * weight).sum())
            )
    return counts


def _build_point_mass_indicator(distribution: Distribution, x: Node) -> Node:
    """Return a node that is 1 where `distribution` has a point mass at `x`, and 0 where it has a density."""
    if distribution.is_discrete:
        return ONE
    if isinstance(distribution, Censored):
        return maximum(distribution.is_censored(x), _build_point_mass_indicator(distribution.inner, x))
    return distribution.is_atom(x) if distribution.has_atoms else ZERO


class Comparison:
    """Posterior model probabilities.

    `probability`, `log_evidence` and `prior` are indexed by model name. The computed values have a numerical `error`.
    """

    def __init__(
        self, evidence: Mapping[Any, ValueWithError], prior: Mapping[Any, float], methods: Mapping[Any, str]
    ) -> None:
        key_description = "one of the models"
        self.log_evidence = NamedResults(evidence, key_description)
        self.prior = NamedResults(prior, key_description)
        self.method = NamedResults(methods, key_description)
        log_joint = np.array([evidence[name] + math.log(prior[name]) for name in evidence])
        errors = np.array([value.error for value in evidence.values()])

        def compute_probabilities(shift: Any) -> Any:
            """Return each model's probability with its log evidence raised by `shift` and the others' lowered."""
            shifted_log_joints = log_joint - shift + np.diag(2 * shift)
            return np.exp(np.diag(shifted_log_joints) - np.logaddexp.reduce(shifted_log_joints, axis=1))

        center, low, high = (compute_probabilities(sign * errors) for sign in (0, -1, 1))
        self.probability = NamedResults(
            dict(zip(evidence, map(ValueWithError, center, np.fmax(high - center, center - low)))), key_description
        )
        self.model_sources: dict[str, str] = {}  # the text of each model, for reports
        self.best = list(evidence)[int(log_joint.argmax())]

    def log_bayes_factor(self, a: str, b: str) -> ValueWithError:
        """Return the natural logarithm of `bayes_factor(a, b)`."""
        log_evidence_a = self.log_evidence[a]
        log_evidence_b = self.log_evidence[b]
        if a != b and log_evidence_a == log_evidence_b == -math.inf:
            raise InferenceError(f"the data are impossible under both {a} and {b}, so they have no Bayes factor")
        return ValueWithError(
            log_evidence_a - log_evidence_b if a != b else 0.0, (log_evidence_a.error + log_evidence_b.error) * (a != b)
        )

    def bayes_factor(self, a: str, b: str) -> ValueWithError:
        """Return the ratio of the marginal likelihoods of two models.

        Parameters
        ----------
        a, b : str
            The names of the models in the numerator and the denominator.

        Returns
        -------
        ValueWithError

        Raises
        ------
        InferenceError
            If the data are impossible under both models.
        """
        log_ratio = self.log_bayes_factor(a, b)
        with np.errstate(all="ignore"):
            return ValueWithError(
                np.exp(log_ratio), np.exp(log_ratio) * np.expm1(log_ratio.error) if np.isfinite(log_ratio) else 0.0
            )

    @property
    def error(self) -> float:
        """The largest numerical error of the probabilities."""
        return float(max(probability.error for probability in self.probability.values()))


@dataclass(frozen=True, repr=False)
class LikelihoodRatio:
    """A likelihood-ratio test: twice the gain in log likelihood, with its chi-square p-value (Wilks' theorem)."""

    statistic: float
    df: int
    p_value: float
    small: MaximumLikelihood
    large: MaximumLikelihood
    note: str = ""  # any caveat about the null distribution of the statistic


# Relative amount by which optimizer error may leave the full model's log likelihood below the restricted model's.
LOG_LIKELIHOOD_RTOL = 1e-8


def run_likelihood_ratio_test(fits: Mapping[str, MaximumLikelihood]) -> LikelihoodRatio:
    """Test the first of two named fits, the restricted model, against the second."""
    check_comparable({name: fit.observed for name, fit in fits.items()}, fits)
    null, full = fits.values()
    df = full.degrees_of_freedom - null.degrees_of_freedom
    log_likelihood_ratio = full.log_likelihood - null.log_likelihood
    if df < 1:
        raise ModelError(
            f"the small model has {null.degrees_of_freedom} free parameters and the large one "
            f"{full.degrees_of_freedom}, so the first is not a special case of the second",
            fix="Give the restricted model first. For models that are not nested, use compare().",
        )
    if log_likelihood_ratio < -LOG_LIKELIHOOD_RTOL * (1 + abs(null.log_likelihood)):
        raise ModelError(
            "the small model fits better than the large one, so it is not a special case of it",
            fix="Widen the ranges of the large model's priors. For models that are not nested, use compare().",
        )
    for parameter in full.likelihood.parameters:
        if parameter.distribution.is_discrete and parameter.name not in null.parameters:
            raise InferenceError(
                f"{parameter.name} is discrete, so the statistic does not follow a chi-square distribution",
                fix="Use compare().",
            )
    if support_parameter := full.find_support_parameter():
        raise InferenceError(
            f"the range of the data depends on {support_parameter}, "
            "so the statistic does not follow a chi-square distribution",
            fix="Use compare().",
        )
    statistic = max(2 * log_likelihood_ratio, 0.0)
    p_value, note = _compute_p_value(statistic, df, null, full)
    return LikelihoodRatio(statistic, df, p_value, null, full, note)


# A likelihood-ratio statistic below this value is assigned to the point mass at zero of the chi-square mixture.
ZERO_STATISTIC_ATOL = 1e-6


def _compute_p_value(statistic: float, df: int, null: MaximumLikelihood, full: MaximumLikelihood) -> tuple[float, str]:
    """Return the p-value, corrected if the null lies on a boundary, and a note on any caveat."""
    from scipy.special import chdtrc

    with np.errstate(all="ignore"):
        nesting = classify_nesting(null, full)
        wilks_p_value = float(chdtrc(df, statistic))
    if nesting is None:
        return wilks_p_value, (
            "It could not be checked that the small model is a special case of the large one. "
            "If it sets a scale parameter to zero, the p-value is too large, by about a factor of two."
        )
    if not nesting.is_nested:
        raise ModelError(
            "no values of the large model's parameters were found that give the small model's fitted distribution, "
            "so the small model is not a special case of it",
            fix="Widen the ranges of the large model's priors. For models that are not nested, use compare().",
        )
    if nesting.unidentified_parameters:
        raise InferenceError(
            f"{nesting.unidentified_parameters[0]} has no effect under the small model, "
            "so the statistic does not follow a chi-square distribution",
            fix="Use compare().",
        )
    if not nesting.boundary_parameters:
        return wilks_p_value, ""
    boundary_note = (
        f"The small model lies on the boundary of the range of {', '.join(dict.fromkeys(nesting.boundary_parameters))}"
    )
    if len(nesting.boundary_parameters) > 1 or np.isinf(null.maximum.optimum.position).any():
        return wilks_p_value, f"{boundary_note}, so the p-value is an upper bound."
    # With probability 1/2 the maximum also lies on the boundary, which removes one degree of freedom (Chernoff, 1954).
    reduced_df_p_value = float(chdtrc(df - 1, statistic)) if df > 1 else float(statistic < ZERO_STATISTIC_ATOL)
    mixture_description = f"an equal mixture of chi-square distributions with {df - 1} and {df} degrees of freedom"
    return (wilks_p_value + reduced_df_p_value) / 2, f"{boundary_note}, so the p-value is from {mixture_description}."

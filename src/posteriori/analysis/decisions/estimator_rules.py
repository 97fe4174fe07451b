"""Estimation rules: posterior mean, median and mode, maximum likelihood, best linear, and a user's formula.

Each maps data sets of shape (dataset_count, dataset_size) to estimates of shape (dataset_count, target_size).
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from posteriori.analysis.decisions.batch_posterior import BatchPosterior
from posteriori.analysis.decisions.experiment import BatchFailures, Experiment, raise_first_failure
from posteriori.analysis.decisions.linear_estimator import MAX_INPUT_COUNT, LinearCombinations
from posteriori.analysis.likelihood.flat_maximum import center_flat_maximum, find_central_mode
from posteriori.analysis.likelihood.problem import get_likelihood_problem
from posteriori.analysis.likelihood.regularity import maximize_likelihood
from posteriori.errors import DataError, InferenceError, ModelError, suggest_name
from posteriori.inference.optimization.maximize import MAXIMUM_TOLERANCE_SDS, find_global_maximum
from posteriori.inference.posterior.joint_mode import evaluate_at_maximum
from posteriori.inference.queries.marginal import Marginal
from posteriori.inference.queries.posterior_state import PosteriorState
from posteriori.options import Settings
from posteriori.utils.arrays import Array

RULE_NAMES = ("lms", "map", "median", "linear", "mle")


class EstimatorRule:
    """The base class of the rules, which take data sets in the layout of their `sampling_model`."""

    is_bayes = True  # whether the estimate is a function of the posterior
    is_order_invariant = True
    relative_error = 0.0  # the rule's numerical error, relative to the estimation error
    note = ""
    may_have_poles = False

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self.sampling_model = experiment.get_sampling_model(use_statistics=True)
        if any(experiment.parsed_model.statements[name].kind == "=" for name in experiment.given):
            _ = self.sampling_model.plan  # raises if the formula cannot be observed

    @cached_property
    def dimension(self) -> int:
        """The number of dimensions that the rule integrates numerically for each data set."""
        return self.sampling_model.dimension

    @property
    def cost_dimension(self) -> int:
        """The dimension that determines the memory per data set, for chunking. An optimization counts as 1."""
        return max(self.dimension if self.is_bayes else 0, int(self.relative_error > 0))

    def compute_estimates(self, posteriors: BatchPosterior) -> Array:
        """Return the estimate from each posterior."""
        raise NotImplementedError

    def __call__(self, datasets: Array, posteriors: BatchPosterior | None = None) -> tuple[Array, BatchFailures]:
        """Return the estimates and the failures. Pass `posteriors` if those of `datasets` are already computed."""
        posteriors = posteriors or BatchPosterior(self.sampling_model, datasets)
        return record_nonfinite_estimates(
            self.compute_estimates(posteriors),
            posteriors.failures,
            f"the posterior gives {self.experiment.target} no finite estimate",
        )

    @cached_property
    def linear_coefficients(self) -> tuple[Array, Array] | None:
        """The slopes (target_size, input_count) and the intercepts, or None unless the rule is known to be linear."""
        full_model = self.experiment.get_sampling_model()
        if (
            not full_model.is_gaussian
            or self.dimension
            or (combinations := LinearCombinations(full_model)).input_count > MAX_INPUT_COUNT
        ):
            return None
        step = 2.0**20  # large, so that subtracting a large intercept causes no catastrophic cancellation
        datasets = step * (combinations.input_indices == np.arange(-1, combinations.input_count)[:, None])
        values, failures = self(self.sampling_model.compute_statistics(datasets))
        raise_first_failure(failures, 1)
        return (values[1:] - values[0]).T / step, values[0]


def record_nonfinite_estimates(values: Array, failures: BatchFailures, cause: str) -> tuple[Array, BatchFailures]:
    """Return `values`, and `failures` extended by an error with `cause` for each row that is not finite."""
    error = InferenceError(cause, fix='Use another rule, such as "median", or other data.')
    return values, dict.fromkeys(np.flatnonzero(~np.isfinite(values).all(1)).tolist(), error) | failures


class PosteriorMeanRule(EstimatorRule):
    """The posterior mean, which is the least mean squares (LMS) estimator."""

    def compute_estimates(self, posteriors: BatchPosterior) -> Array:
        return posteriors.mean


class PosteriorMedianRule(EstimatorRule):
    """The posterior median, which minimizes the expected absolute error."""

    relative_error = 1e-9

    def compute_estimates(self, posteriors: BatchPosterior) -> Array:
        return posteriors.query_marginal(Marginal.median)


# Relative error assumed for the mode of a numerically integrated marginal, which is less accurate than an optimum.
MARGINAL_MODE_RELATIVE_ERROR = 1e-6


class PosteriorModeRule(EstimatorRule):
    """The mode of the target's marginal posterior (MAP), with the other latent variables integrated out."""

    relative_error = MAXIMUM_TOLERANCE_SDS

    def __init__(self, experiment: Experiment) -> None:
        super().__init__(experiment)
        sampling_model = self.sampling_model
        self._mode_problem = None
        binding = sampling_model.make_planned_binding(np.zeros((1, sampling_model.dataset_size)))
        if [variable.node for variable in sampling_model.plan.translator.variables] == [
            sampling_model.posterior_target
        ]:
            self._mode_problem = sampling_model.plan.get_mode_problem(binding)
            problem = self._mode_problem.reduced.problem
            if problem.continuous_nodes and not any(term.placeholders for term in problem.terms):
                self.note = "The posterior is flat, so the rule takes the midpoint of its range."
        else:
            self.relative_error = MARGINAL_MODE_RELATIVE_ERROR

    def compute_estimates(self, posteriors: BatchPosterior) -> Array:
        mode_problem = self._mode_problem
        target = self.sampling_model.posterior_target
        if self.note:
            return posteriors.query_marginal(Marginal.mean)
        if mode_problem is None:
            return posteriors.query_marginal(Marginal.mode if self.sampling_model.target_shape else find_central_mode)

        def find_mode(state: PosteriorState) -> Array:
            optimum = center_flat_maximum(find_global_maximum(mode_problem.unconstrained, state.data, state.settings))[
                0
            ]
            return evaluate_at_maximum(mode_problem, optimum, [target])[0][0]

        return posteriors.collect_values(find_mode, [int(np.prod(self.sampling_model.target_shape))])


class MaximumLikelihoodRule(EstimatorRule):
    """The target evaluated at the maximum likelihood estimate of the parameters."""

    is_bayes = False
    relative_error = MAXIMUM_TOLERANCE_SDS

    def __init__(self, experiment: Experiment) -> None:
        super().__init__(experiment)
        self._likelihood = get_likelihood_problem(
            self.sampling_model.plan,
            self.sampling_model.make_planned_binding(np.zeros((1, self.sampling_model.dataset_size))),
        )
        if not self.sampling_model.posterior_target.placeholders <= self._likelihood.parameter_nodes:
            raise ModelError(
                f"{experiment.target} has no maximum-likelihood estimate: "
                "it is integrated out, or it does not affect the data",
                fix='Use rule="lms" or "map".',
            )
        self.dimension = sum(node.size for node in self._likelihood.compiled.unconstrained.coordinates)
        self.relative_error = MAXIMUM_TOLERANCE_SDS if self.dimension else 0.0
        self.dimension = min(self.dimension, 2)  # optimization costs far less than integration
        self.may_have_poles = self.sampling_model.posterior_target.op != "placeholder"

    def __call__(self, datasets: Array, posteriors: BatchPosterior | None = None) -> tuple[Array, BatchFailures]:
        binding = self.sampling_model.make_planned_binding(datasets)
        failures = self.sampling_model.plan.validator.find_errors(binding, binding.data)
        maximum = maximize_likelihood(self._likelihood, binding.data, Settings())
        values = maximum.evaluate_nodes(self._likelihood, [self.sampling_model.posterior_target])[0].reshape(
            len(datasets), -1
        )
        values[list(maximum.failures | failures)] = np.nan
        return record_nonfinite_estimates(
            values, maximum.failures | failures, f"{self.experiment.target} is not finite at the maximum"
        )


class LinearRule(EstimatorRule):
    """The linear least mean squares (LLMS) estimator."""

    is_bayes = False

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self.sampling_model = experiment.get_sampling_model()
        self.dimension = 0
        combinations = LinearCombinations(self.sampling_model)
        self.slopes, self.intercept = self.linear_coefficients = combinations.solve_least_squares()
        self.coefficients = combinations.expand_coefficients(self.slopes)

    def __call__(self, datasets: Array, posteriors: BatchPosterior | None = None) -> tuple[Array, BatchFailures]:
        return datasets @ self.coefficients.T + self.intercept, {}


# Minimum string similarity, from 0 to 1, for a rule name to be suggested as a spelling correction.
MIN_NAME_SIMILARITY = 0.6


class FormulaRule(EstimatorRule):
    """An estimator that the user gives as a formula in the data."""

    is_bayes = is_order_invariant = False
    may_have_poles = True

    def __init__(self, experiment: Experiment, text: str) -> None:
        self.experiment = experiment
        self.sampling_model = experiment.get_sampling_model()
        self.dimension = 0
        self.text = text
        self.linear_coefficients = None
        if text.isidentifier() and text not in experiment.parsed_model.names:
            fix = suggest_name(
                text,
                RULE_NAMES,
                f"The rules are {', '.join(RULE_NAMES)}, or a formula in the data.",
                MIN_NAME_SIMILARITY,
            )
            raise ModelError(f"{text} is not a rule", fix=fix)
        node, values = self.sampling_model.evaluate_formula(
            text, self.sampling_model.make_binding(np.ones((1, self.sampling_model.dataset_size)))
        )
        if values.size != np.prod(self.sampling_model.target_shape):
            target_size = int(np.prod(self.sampling_model.target_shape))
            raise DataError(
                f"the rule {text} gives {values.size} values, but {experiment.target} has {target_size}",
                fix=f"Reduce over the rows, as in mean({experiment.given[0]})." if node.plate else None,
            )
        statistic_formula = experiment.statistic_model and experiment.statistic_model.rewrite_formula(text)
        self.sampling_model = experiment.get_sampling_model(use_statistics=bool(statistic_formula))
        self._formula = statistic_formula or text

    def __call__(self, datasets: Array, posteriors: BatchPosterior | None = None) -> tuple[Array, BatchFailures]:
        values = self.sampling_model.evaluate_formula(self._formula, self.sampling_model.make_binding(datasets))[1]
        values = np.moveaxis(values[..., 0, :], (-1, -2), (0, 1)).reshape(values.shape[-1], -1)
        return record_nonfinite_estimates(
            np.array(np.broadcast_to(values, (len(datasets), values.shape[1]))), {}, f"{self.text} is not finite"
        )


def make_rule(experiment: Experiment, name: str) -> EstimatorRule:
    """Return the rule called `name`, or a formula rule. A jointly Gaussian model gets the cheapest equivalent rule."""
    if name in ("map", "median") and experiment.get_sampling_model().is_gaussian:
        name = "lms"
    if (
        name == "lms"
        and (full_model := experiment.get_sampling_model()).is_gaussian
        and experiment.get_sampling_model(use_statistics=True).dimension
    ):
        # Elimination found no closed form, but the first two moments give the same rule exactly.
        is_proper = all(variable.distribution.is_proper for variable in full_model.prior_translator.variables)
        name = "linear" if is_proper and LinearCombinations(full_model).input_count < MAX_INPUT_COUNT // 2 else name
    rule_class = {
        "lms": PosteriorMeanRule,
        "map": PosteriorModeRule,
        "median": PosteriorMedianRule,
        "linear": LinearRule,
        "mle": MaximumLikelihoodRule,
    }.get(name)
    return rule_class(experiment) if rule_class else FormulaRule(experiment, name)

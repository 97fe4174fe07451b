"""The hypotheses of a test, and the choice among them from their posterior probabilities."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from posteriori.analysis.decisions.batch_posterior import BatchPosterior
from posteriori.analysis.decisions.experiment import BatchFailures, Experiment, SamplingModel
from posteriori.analysis.decisions.neyman_pearson import (
    UNDERFLOW_LOG_ODDS,
    CriticalValue,
    compress_log_odds,
    compute_log_odds,
)
from posteriori.compiler.graph.analysis import varies_continuously
from posteriori.errors import InferenceError, ModelError, PosterioriError
from posteriori.inference.queries.marginal import Marginal
from posteriori.utils.arrays import Array
from posteriori.utils.validation import validate_probability

# Maximum number of hypotheses in a test; the confusion matrix needs one expectation for each pair.
MAX_HYPOTHESIS_COUNT = 64
# Relative tolerance within which numerically integrated posterior risks are tied.
NUMERICAL_TIE_RTOL = 1e-8
# Relative tolerance within which closed-form posterior risks are tied.
EXACT_TIE_RTOL = 1e-12
# Number of prior draws used to find the possible values of the hypothesis.
HYPOTHESIS_DRAW_COUNT = 20_000
# Maximum number of candidate values of the hypothesis whose prior probability is computed.
MAX_CANDIDATE_COUNT = 10_000
# Maximum prior probability that the enumerated values of the hypothesis may omit.
MAX_MISSING_MASS = 1e-9
# Posterior probabilities whose sum differs from 1 by more than this value are dominated by rounding error.
MAX_NORMALIZATION_ERROR = 0.5


class DecisionRule:
    """A MAP, Bayes or Neyman-Pearson rule.

    A Neyman-Pearson rule also needs a critical value, which `ErrorRates` computes by averaging over the data.
    """

    def __init__(self, experiment: Experiment, loss: Any, false_alarm: Any) -> None:
        self.experiment = experiment
        self.hypothesis = experiment.target
        self.given = list(experiment.given)
        self.rows = experiment.row_count
        with np.errstate(all="ignore"):
            self.sampling_model = experiment.get_sampling_model(use_statistics=True)
            self.hypothesis_codes = self._enumerate_hypotheses()
            self.tie_tolerance = NUMERICAL_TIE_RTOL if self.sampling_model.dimension else EXACT_TIE_RTOL
        labels = self.sampling_model.prior_translator.get_outcome_labels(self.sampling_model.prior_target)
        hypothesis_count = len(self.hypothesis_codes)
        self.values = [
            labels[int(code)] if labels else int(code) if code % 1 == 0 else code
            for code in self.hypothesis_codes.tolist()
        ]
        self.false_alarm = None if false_alarm is None else validate_probability(false_alarm, "false_alarm", 0.05)
        self.loss = None if loss is None else _parse_loss_matrix(loss, hypothesis_count)
        if false_alarm is not None and loss is not None:
            raise PosterioriError("loss and false_alarm are mutually exclusive", fix="Give one of them.")
        if false_alarm is not None:
            self.require_two_hypotheses("a false-alarm rate")

    def require_two_hypotheses(self, subject: str) -> None:
        """Raise ModelError, naming `subject`, unless the test is binary."""
        if len(self.values) != 2:
            raise ModelError(
                f"{subject} needs two hypotheses, but {self.hypothesis} has {len(self.values)} values",
                fix=f'Test a condition instead, as in "{self.hypothesis} != {self.values[0]!r}".',
            )

    def _enumerate_hypotheses(self) -> Array:
        """Return the sorted numeric values that the hypothesis can take."""
        sampling_model = self.sampling_model
        node = self.sampling_model.prior_target
        name = self.hypothesis
        variables = sampling_model.prior_translator.variables
        if sampling_model.target_shape:
            raise ModelError(
                f"{name} has several elements, but a test needs a scalar", fix=f"Pick one, as in {name}[0]."
            )
        if varies_continuously(
            node, frozenset(variable.node for variable in variables if not variable.distribution.is_discrete)
        ):
            raise ModelError(
                f"{name} is continuous, but a test needs a discrete hypothesis",
                fix=f'Test a condition such as "{name} > 0", or use estimator().',
            )
        low, high = sampling_model.compute_bounds(node)
        if high - low < MAX_HYPOTHESIS_COUNT and (
            node.op == "placeholder" or node.op in ("less", "less_equal", "equal")
        ):
            return np.arange(np.ceil(low), high + 1)
        codes = np.unique(sampling_model.simulate_datasets(HYPOTHESIS_DRAW_COUNT)[1])
        if high - low < MAX_CANDIDATE_COUNT and not (codes % 1).any():
            codes = np.arange(np.ceil(low), np.floor(high) + 1)
        masses = self._prior_marginal.pmf(codes[:MAX_CANDIDATE_COUNT])
        if (
            masses > 0
        ).sum() > MAX_HYPOTHESIS_COUNT or not masses.sum() > 1 - MAX_MISSING_MASS - 3 * self._prior_marginal.error:
            fix = f'Narrow its prior, test a condition such as "{name} > 0", or use estimator().'
            raise ModelError(
                f"{name} has more than {MAX_HYPOTHESIS_COUNT} values, or some too improbable to enumerate", fix=fix
            )
        return codes[masses > 0]

    @cached_property
    def _prior_marginal(self) -> Marginal:
        return Marginal(self.sampling_model.prior_state, self.sampling_model.prior_target, self.hypothesis, None, None)

    @cached_property
    def prior(self) -> Array:
        """The prior probability of each hypothesis."""
        with np.errstate(all="ignore"):
            masses = np.asarray(self._prior_marginal.pmf(self.hypothesis_codes))
        if not masses.all():
            value = self.values[int(masses.argmin())]
            if self.sampling_model.prior_target.op == "equal" or "!=" in self.hypothesis:
                raise ModelError(
                    f"the prior determines {self.hypothesis} before any data: that value has prior probability 0 or 1",
                    fix="Give a point null its own probability, as in h ~ Bernoulli(0.5); size ~ Normal(0, 1); "
                    't = h * size, and test "h".',
                )
            raise ModelError(f"{self.hypothesis} is never {value!r}, so that value is not a hypothesis", fix="Omit it.")
        return masses

    def compute_posterior_probabilities(self, datasets: Array) -> tuple[Array, BatchFailures]:
        """Return the probabilities, of shape (dataset_count, hypothesis_count), and the failures."""
        posteriors = BatchPosterior(self.sampling_model, datasets)
        probabilities = posteriors.compute_probabilities(self.hypothesis_codes)
        rounding_error = InferenceError(
            "the data are so extreme that rounding error dominates the odds", fix="Check their units."
        )
        return probabilities, dict.fromkeys(
            np.flatnonzero(np.abs(probabilities.sum(1) - 1) > MAX_NORMALIZATION_ERROR).tolist(), rounding_error
        ) | posteriors.failures

    @cached_property
    def conditional_models(self) -> list[SamplingModel]:
        """The sampling model under each hypothesis; empty unless the hypothesis is a variable that can be fixed."""
        statement = self.experiment.parsed_model.statements.get(self.hypothesis)
        values = self.values if statement and statement.kind == "~" else []
        return [self.experiment.get_sampling_model(True, {self.hypothesis: value}) for value in values]

    @property
    def is_composite(self) -> bool:
        """Whether the data also depend on nuisance variables."""
        return [variable.node for variable in self.sampling_model.plan.translator.variables] != [
            self.sampling_model.posterior_target
        ]

    def compute_log_odds(self, datasets: Array, probabilities: Array) -> Array:
        """Return the log odds of the second hypothesis, from the two log evidences where a probability underflows."""
        log_odds = compute_log_odds(probabilities)
        extreme_indices = np.flatnonzero(np.abs(log_odds) > UNDERFLOW_LOG_ODDS)
        if len(extreme_indices) and self.conditional_models:
            null_log_evidence, alternative_log_evidence = (
                BatchPosterior(sampling_model, datasets[extreme_indices]).log_evidence
                for sampling_model in self.conditional_models
            )
            exact_log_odds = compress_log_odds(
                alternative_log_evidence - null_log_evidence + np.log(self.prior[1] / self.prior[0])
            )
            log_odds[extreme_indices] = np.where(np.isnan(exact_log_odds), log_odds[extreme_indices], exact_log_odds)
        return log_odds

    def _compute_posterior_risks(self, probabilities: Array) -> Array:
        """Return the posterior expected loss of each decision, up to a constant."""
        return -probabilities if self.loss is None else probabilities @ self.loss

    def choose_hypotheses(self, datasets: Array, probabilities: Array, critical_value: CriticalValue | None) -> Array:
        """Return the index of the chosen hypothesis: by `critical_value` if given, and otherwise by minimum risk."""
        if critical_value:
            return critical_value.is_rejected(datasets, self.compute_log_odds(datasets, probabilities)).astype(np.intp)
        risks = self._compute_posterior_risks(probabilities)
        min_risk = risks.min(1, keepdims=True)
        return np.asarray((risks <= min_risk + self.tie_tolerance * np.abs(min_risk)).argmax(1))

    def compute_decision_margin(
        self, datasets: Array, probabilities: Array, critical_value: CriticalValue | None
    ) -> Array:
        """Return the relative change in the odds that would change the decision, for each data set."""
        if critical_value:
            return np.abs(self.compute_log_odds(datasets, probabilities) - critical_value.log_odds)
        min_risk, second_risk = np.sort(self._compute_posterior_risks(probabilities), axis=1).T[:2]
        return np.asarray((second_risk - min_risk) / (np.abs(second_risk) + np.abs(min_risk)))


def _parse_loss_matrix(loss: Any, hypothesis_count: int) -> Array:
    """Validate the user's `loss[truth][decision]`, and return it as an array."""
    try:
        matrix = np.array(loss, float)
    except (TypeError, ValueError):
        matrix = np.zeros(0)
    if matrix.shape != (hypothesis_count, hypothesis_count) or not np.isfinite(matrix).all():
        fix = "Write loss[truth][decision], as in [[0, 1], [10, 0]]."
        raise PosterioriError(
            f"loss must be {hypothesis_count} by {hypothesis_count} finite numbers, a row for each hypothesis", fix=fix
        )
    return matrix

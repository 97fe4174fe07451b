"""The description of a result of any type, by single dispatch.

This module imports every analysis, so only plots and reports use it. Each facade calls the function for its type
directly, so that `print(posterior)` does not trigger those imports.
"""

from __future__ import annotations

from functools import singledispatch

from posteriori.analysis.benford.screening import Screening
from posteriori.analysis.checking.loo import LeaveOneOut
from posteriori.analysis.checking.predictive import PredictiveCheck
from posteriori.analysis.checking.sensitivity import PriorSensitivity
from posteriori.analysis.decisions.bayes_action import Decision
from posteriori.analysis.decisions.comparison import Comparison, LikelihoodRatio
from posteriori.analysis.decisions.estimator import Estimator, EstimatorSet
from posteriori.analysis.decisions.hypothesis_test import HypothesisTest
from posteriori.analysis.likelihood.fit import MaximumLikelihood
from posteriori.inference.posterior.groups import Groups
from posteriori.inference.posterior.posterior import Posterior
from posteriori.inference.queries.marginal import Marginal
from posteriori.presentation import benford, checks, decisions, groups, likelihood, posteriors
from posteriori.presentation.description import Description


@singledispatch
def describe_result(result: object) -> Description:
    """Return the default description of a core result, or raise `TypeError` for any other object."""
    raise TypeError(f"no description is registered for {type(result).__name__}")


describe_result.register(Posterior, posteriors.describe_posterior)
describe_result.register(Marginal, posteriors.describe_marginal)
describe_result.register(Groups, groups.describe_groups)
describe_result.register(MaximumLikelihood, likelihood.describe_fit)
describe_result.register(Comparison, likelihood.describe_comparison)
describe_result.register(LikelihoodRatio, likelihood.describe_likelihood_ratio)
describe_result.register(Decision, decisions.describe_decision)
describe_result.register(Estimator, lambda estimator: decisions.describe_estimators([estimator]))
describe_result.register(EstimatorSet, lambda estimators: decisions.describe_estimators(list(estimators)))
describe_result.register(HypothesisTest, decisions.describe_test)
describe_result.register(PredictiveCheck, checks.describe_predictive_check)
describe_result.register(LeaveOneOut, checks.describe_leave_one_out)
describe_result.register(PriorSensitivity, checks.describe_prior_sensitivity)
describe_result.register(Screening, benford.describe_screening)

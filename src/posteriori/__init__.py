"""Bayesian inference for models in textbook notation, with a bound on the numerical error of each result.

Start with `Model.parse` and `Model.posterior`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from posteriori.errors import DataError, InferenceError, ModelError, PosterioriError

if TYPE_CHECKING:
    from posteriori import data as data
    from posteriori.api.bayes_action import Decision
    from posteriori.api.benford import Screening, benford
    from posteriori.api.checks import LeaveOneOut, PredictiveCheck, PriorSensitivity
    from posteriori.api.comparison import Comparison, LikelihoodRatio, compare, likelihood_ratio_test
    from posteriori.api.decisions import Estimator, Estimators, HypothesisTest
    from posteriori.api.files import load, update_saved
    from posteriori.api.groups import GroupMarginal, Groups
    from posteriori.api.likelihood import MaximumLikelihood
    from posteriori.api.marginal import Marginal
    from posteriori.api.model import Model
    from posteriori.api.posterior import Posterior
    from posteriori.api.summary import Summary
    from posteriori.api.value_types import (
        ArrayWithError,
        DataReport,
        DecisionRegion,
        DeviationPosterior,
        ExcessRecords,
        LooDifference,
        NamedResults,
        PredictiveStatistic,
        PriorInfluence,
        RankedGroup,
        RepeatedAmount,
        RocCurve,
        ValueWithError,
        VarianceDecomposition,
    )
    from posteriori.distributions.registry import register_distribution

    __version__: str

__all__ = [
    "Comparison",
    "DataError",
    "DataReport",
    "Decision",
    "DecisionRegion",
    "DeviationPosterior",
    "Estimator",
    "Estimators",
    "ExcessRecords",
    "GroupMarginal",
    "Groups",
    "HypothesisTest",
    "InferenceError",
    "LeaveOneOut",
    "LikelihoodRatio",
    "LooDifference",
    "Marginal",
    "MaximumLikelihood",
    "Model",
    "ModelError",
    "NamedResults",
    "Posterior",
    "PosterioriError",
    "PredictiveCheck",
    "PredictiveStatistic",
    "PriorInfluence",
    "PriorSensitivity",
    "RankedGroup",
    "RepeatedAmount",
    "RocCurve",
    "Screening",
    "Summary",
    "ArrayWithError",
    "ValueWithError",
    "VarianceDecomposition",
    "benford",
    "compare",
    "likelihood_ratio_test",
    "load",
    "register_distribution",
    "update_saved",
]

# Each name is imported from its module on first use, which keeps `import posteriori` fast.
_MODULES_BY_EXPORT = {
    "Decision": "api.bayes_action",
    "Screening": "api.benford",
    "benford": "api.benford",
    "LeaveOneOut": "api.checks",
    "PredictiveCheck": "api.checks",
    "PriorSensitivity": "api.checks",
    "Comparison": "api.comparison",
    "LikelihoodRatio": "api.comparison",
    "compare": "api.comparison",
    "likelihood_ratio_test": "api.comparison",
    "Estimator": "api.decisions",
    "Estimators": "api.decisions",
    "HypothesisTest": "api.decisions",
    "load": "api.files",
    "register_distribution": "distributions.registry",
    "update_saved": "api.files",
    "GroupMarginal": "api.groups",
    "Groups": "api.groups",
    "MaximumLikelihood": "api.likelihood",
    "Marginal": "api.marginal",
    "Model": "api.model",
    "Posterior": "api.posterior",
    "Summary": "api.summary",
    "DataReport": "api.value_types",
    "DecisionRegion": "api.value_types",
    "DeviationPosterior": "api.value_types",
    "ExcessRecords": "api.value_types",
    "LooDifference": "api.value_types",
    "NamedResults": "api.value_types",
    "PredictiveStatistic": "api.value_types",
    "PriorInfluence": "api.value_types",
    "RankedGroup": "api.value_types",
    "RepeatedAmount": "api.value_types",
    "RocCurve": "api.value_types",
    "ArrayWithError": "api.value_types",
    "ValueWithError": "api.value_types",
    "VarianceDecomposition": "api.value_types",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        from importlib.metadata import version

        return version(__name__)
    if name == "data":
        return import_module(".data", __name__)
    if name not in _MODULES_BY_EXPORT:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from posteriori.utils.lazy_import import import_without_collection

    globals()[name] = getattr(import_without_collection(f"{__name__}.{_MODULES_BY_EXPORT[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

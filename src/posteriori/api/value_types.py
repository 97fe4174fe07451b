"""The records, mappings and numbers that the attributes and methods of results return, under their public names.

They have no summary or plot, so they need no facade. This module is imported only when one of its names is used.
"""

from posteriori.analysis.benford.deviation import DeviationPosterior
from posteriori.analysis.benford.ranking import RankedGroup
from posteriori.analysis.benford.screening import ExcessRecords, RepeatedAmount
from posteriori.analysis.checking.loo import LooDifference
from posteriori.analysis.checking.predictive import PredictiveStatistic
from posteriori.analysis.checking.sensitivity import PriorInfluence
from posteriori.analysis.decisions.estimator import VarianceDecomposition
from posteriori.analysis.decisions.hypothesis_test import RocCurve
from posteriori.analysis.decisions.regions import DecisionRegion
from posteriori.inference.posterior.estimate import NamedResults
from posteriori.inference.posterior.posterior import DataReport
from posteriori.inference.queries.estimate import ArrayWithError, ValueWithError

__all__ = [
    "DataReport",
    "DecisionRegion",
    "DeviationPosterior",
    "ExcessRecords",
    "LooDifference",
    "NamedResults",
    "PredictiveStatistic",
    "PriorInfluence",
    "RankedGroup",
    "RepeatedAmount",
    "RocCurve",
    "ArrayWithError",
    "ValueWithError",
    "VarianceDecomposition",
]

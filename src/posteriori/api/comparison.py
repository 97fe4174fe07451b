"""Model comparison: posterior model probabilities from the evidence, and the likelihood-ratio test."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from posteriori.analysis.decisions import comparison as core
from posteriori.api.base import Result
from posteriori.api.likelihood import MaximumLikelihood
from posteriori.api.model import Model
from posteriori.data import read
from posteriori.errors import ImpossibleDataError, ModelError, PosterioriError
from posteriori.inference.posterior.fitting import Planner
from posteriori.inference.queries.estimate import ValueWithError
from posteriori.modeling.binding.columns import FIT_OPTION_NAMES, select_columns

if TYPE_CHECKING:
    from posteriori.data.type_aliases import DataSource, DataValue
    from posteriori.presentation.description import Description


class Comparison(core.Comparison, Result):
    """The posterior probabilities of several models, as `compare` returns them.

    `probability`, `log_evidence`, `prior` and `method` are mappings by model name. Each computed value has an `error`.
    """

    def _describe(self) -> Description:
        from posteriori.presentation.likelihood import describe_comparison

        return describe_comparison(self)


class LikelihoodRatio(core.LikelihoodRatio, Result):
    """The `statistic`, `df` and `p_value` of a likelihood-ratio test, with the fits of both models."""

    small: MaximumLikelihood
    large: MaximumLikelihood

    def _describe(self) -> Description:
        from posteriori.presentation.likelihood import describe_likelihood_ratio

        return describe_likelihood_ratio(self)


def compare(
    models: Mapping[str, Model],
    data: DataSource | None = None,
    *,
    prior: Mapping[str, float] | None = None,
    counts: str | None = None,
    drop_blank_rows: bool = False,
    tolerance: float | None = None,
    time_limit: float | None = None,
    seed: int | None = None,
    method: str | None = None,
    progress: bool | None = None,
    **constants: DataValue,
) -> Comparison:
    """Compute the posterior probability of each model from its evidence (marginal likelihood).

    Parameters
    ----------
    models
        Two or more models, by name.
    data
        The data, which every model must observe.
    prior
        A positive weight for each model, by name. The default is uniform.
    counts, drop_blank_rows, tolerance, time_limit, seed, method, progress
        As in `Model.posterior`. They apply to each fit.
    **constants
        Further data, by name. Each model receives those that it uses.

    Returns
    -------
    Comparison
        A model under which the data are impossible has probability zero.

    Raises
    ------
    DataError
        If the models do not observe the same values.
    ModelError
        If an observed variable is discrete in one model and continuous in another.
    """
    if not isinstance(models, Mapping) or len(models) < 2:
        raise PosterioriError("compare takes two or more models by name", fix='Write compare({"a": a, "b": b}, data).')
    if "by" in constants:
        raise PosterioriError("models are compared on one set of data at a time", fix="Compare each group in turn.")
    keywords = {
        "counts": counts,
        "drop_blank_rows": drop_blank_rows,
        "tolerance": tolerance,
        "time_limit": time_limit,
        "seed": seed,
        "method": method,
        "progress": progress,
        **constants,
    }
    prior_probabilities = _normalize_prior(list(models), prior)
    data = _read_once(data)
    log_evidences, methods, observed_by_model, fits = {}, {}, {}, {}
    impossible_models: dict[str, list[str]] = {}  # the observed variables of each model with zero likelihood
    for name, model_keywords in _split_keywords(models, keywords).items():
        try:
            posterior = models[name].posterior(data, by=None, **model_keywords)
            log_evidences[name] = ValueWithError(posterior.log_evidence, posterior.log_evidence_error)
        except PosterioriError as error:
            if len(impossible_models) == len(models) - 1 or not isinstance(error, ImpossibleDataError):
                raise type(error)(f"in {name}, {error.cause}", at=error.at, fix=error.fix) from None
            log_evidences[name] = ValueWithError(-math.inf)
            methods[name] = "the data are impossible"
            impossible_models[name] = _find_observed_names(models[name], data, model_keywords)
            continue
        methods[name] = posterior.method
        observed_by_model[name] = posterior.observed
        fits[name] = posterior.to_core()
    value_counts = next(iter(observed_by_model.values()))
    for name, columns in impossible_models.items():
        observed_by_model[name] = {column: value_counts.get(column, (0, 0)) for column in columns}
    core.check_comparable(observed_by_model, fits)
    comparison = Comparison(log_evidences, prior_probabilities, methods)
    comparison.model_sources = {str(name): model.text for name, model in models.items()}
    return comparison


def likelihood_ratio_test(
    small: Model,
    large: Model,
    data: DataSource | None = None,
    *,
    counts: str | None = None,
    drop_blank_rows: bool = False,
    **constants: DataValue,
) -> LikelihoodRatio:
    """Test a restricted model against a model that contains it, by Wilks's chi-square approximation.

    Parameters
    ----------
    small
        The restricted model, which is the null hypothesis.
    large
        The model of which `small` is a special case.
    data
        The data, which both models must observe.
    counts, drop_blank_rows
        As in `Model.mle`.
    **constants
        Further data, by name. Each model receives those that it uses.

    Returns
    -------
    LikelihoodRatio
        The test statistic, its degrees of freedom and the p-value.

    Raises
    ------
    ModelError
        If `small` is not nested in `large`.
    InferenceError
        If the statistic does not follow a chi-square distribution under `small`.
    """
    models = {"the small model": small, "the large model": large}
    data = _read_once(data)
    fits = {
        name: models[name].mle(data, counts=counts, drop_blank_rows=drop_blank_rows, **model_constants)
        for name, model_constants in _split_keywords(models, constants).items()
    }
    return LikelihoodRatio.from_core(core.run_likelihood_ratio_test(fits))


def _split_keywords(models: Mapping[Any, Any], keywords: Mapping[str, Any]) -> dict[Any, dict[str, Any]]:
    """Return the keywords for each model. A keyword that no model uses goes to all, so that it raises an error."""
    for name, model in models.items():
        if not isinstance(getattr(model, "planner", None), Planner):
            raise ModelError(f"{name} is {type(model).__name__}, not a model", fix="Make it with Model.parse(text).")
    names_by_model = {name: model.planner.parsed_model.names for name, model in models.items()}
    used_names = set().union(*names_by_model.values()) - set(FIT_OPTION_NAMES)
    return {
        model_name: {key: value for key, value in keywords.items() if key in names or key not in used_names}
        for model_name, names in names_by_model.items()
    }


def _read_once(data: Any) -> Any:
    """Read a file or a stream into a table that all models can share."""
    return data if data is None or isinstance(data, Mapping) else read(data)


def _normalize_prior(names: list[Any], prior: Any) -> dict[Any, float]:
    """Validate the prior weights, and return them as probabilities by model name."""
    weights = dict.fromkeys(names, 1.0) if prior is None else prior
    try:
        values = np.array([weights[name] for name in names], float)
    except (KeyError, TypeError, ValueError, IndexError):
        values = np.zeros(0)
    if values.shape != (len(names),) or len(weights) != len(names) or not ((values > 0) & (values < np.inf)).all():
        raise PosterioriError(f"prior must give a positive weight to each of {', '.join(map(str, names))}, by name")
    return dict(zip(names, (values / values.sum()).tolist()))


def _find_observed_names(model: Model, data: Any, keywords: Mapping[str, Any]) -> list[str]:
    """Return the variables of `model` that the data observe, without fitting it."""
    parsed_model = model.planner.parsed_model
    constants = {key: value for key, value in keywords.items() if key not in FIT_OPTION_NAMES}
    option_columns = {"counts": keywords.get("counts")}
    drop_blank_rows = keywords.get("drop_blank_rows", False)
    selection = select_columns(parsed_model, read(data, constants), constants, option_columns, drop_blank_rows)
    return [name for name in selection.columns if name in parsed_model.statements]

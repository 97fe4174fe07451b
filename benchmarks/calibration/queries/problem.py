"""The description of a generated problem: its equivalent spellings and its reference posterior."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Spelling:
    """One way to write a problem. A *quantity* is a scalar that is queried, under a key common to all spellings."""

    text: str
    data: dict
    expressions: dict[str, str]  # the expression of each quantity
    scales: dict[str, float] = field(default_factory=dict)  # the unit scale factor, by quantity key or "y"
    log_jacobian: float = 0.0  # the log evidence in the reference's unit minus that in this spelling's unit
    new_row: dict | None = None  # the predictors at which y is predicted
    counts: str | None = None  # the column of frequency weights


@dataclass
class Reference:
    """The posterior of a problem, in a unit of 1. A member that is None or empty is not queried."""

    marginals: dict  # a `ContinuousMarginal` or a `DiscreteMarginal` for each quantity
    log_evidence: float | None = None
    joint_mode: dict[str, float] = field(default_factory=dict)
    prediction_mean: float | None = None
    prediction_cdf: float | None = None  # at `Problem.prediction_threshold`
    condition_probability: float | None = None  # of `Problem.condition`


@dataclass
class Problem:
    """A model with its data. The posterior is improper if `compute_reference` is None."""

    variants: list[str]  # the names of the spellings; the first is the usual one
    build_spelling: Callable[[str, float], Spelling]  # takes a variant and a unit
    compute_reference: Callable[[int], Reference] | None  # takes the order of the quadrature rules
    stress: str = "none"  # the stress-test scenario, such as "outlier"
    latent_count: int = 1
    prediction_threshold: float = 0.0
    condition: str = ""  # a format string in the keys of the quantities


def choose_option(rng, *options):
    return options[rng.integers(len(options))]


def draw_log_uniform(rng, low, high):
    """Return a log-uniform draw with three significant digits."""
    return float(f"{low * (high / low) ** rng.random():.3g}")

"""The interface that cluster code needs of a model. `posteriori.Model`, in a higher layer, implements it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from posteriori.inference.posterior.fitting import Planner


class FittableModel(Protocol):
    """A parsed model that can be pickled, sent to a worker and fitted there."""

    planner: Planner

    @property
    def posterior(self) -> Callable[..., Any]:
        """The method that fits the model, with the signature of `Model.posterior`."""

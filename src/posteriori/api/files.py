"""Loading a saved posterior, and updating its file in place."""

from __future__ import annotations

from typing import TYPE_CHECKING

from posteriori.api.groups import wrap_result
from posteriori.saving import store

if TYPE_CHECKING:
    from posteriori.api.groups import Groups
    from posteriori.api.posterior import Posterior
    from posteriori.data.type_aliases import DataSource, DataValue


def load(path: store.FilePath) -> Posterior | Groups:
    """Load a result that `save` wrote. Nothing in the file is executed as code.

    Parameters
    ----------
    path
        The saved file.

    Returns
    -------
    Posterior or Groups
        The same type that was saved.

    Raises
    ------
    DataError
        If the file is unreadable, damaged, or in a newer version of the format.
    """
    return wrap_result(store.load_result(path))


def update_saved(path: store.FilePath, more: DataSource | None = None, /, **constants: DataValue) -> Posterior | Groups:
    """Add rows to a saved result, and replace its file atomically.

    The file is locked, so any number of processes may update it concurrently. After an error it is unchanged.

    Parameters
    ----------
    path
        The saved file.
    more
        The new rows, in any form that `Model.posterior` accepts.
    **constants
        Further data, by name.

    Returns
    -------
    Posterior or Groups
        The updated result.

    Raises
    ------
    DataError
        If the file cannot be read or written, or the rows do not match the model.
    InferenceError
        If the result cannot be computed to the tolerance.
    """
    with store.open_transaction(path) as transaction:
        result = wrap_result(transaction.result).update(more, **constants)
        _ = result.method  # runs the fit, so that rows on which it fails are not saved
        transaction.result = result.to_core()
    return result

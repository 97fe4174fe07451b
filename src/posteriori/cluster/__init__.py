"""Fitting on Dask: `by=` on the workers, or sufficient statistics merged across partitions.

Every task is a pure function of its partition, so Dask may run it again when a worker is lost.
"""

from posteriori.cluster.groups import by_group

__all__ = ["by_group"]

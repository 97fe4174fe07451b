"""Readers that convert a mapping, a data frame or a file to named columns of numbers or labels."""

from posteriori.data.chunking import chunks
from posteriori.data.labels import Labels
from posteriori.data.sources import read
from posteriori.data.table import Table

__all__ = ["Labels", "Table", "chunks", "read"]

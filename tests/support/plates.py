"""Plates for tests that build graphs directly, without a model."""

from posteriori.compiler.graph.plates import Plate, PlateKind

ROW_PLATE = Plate(PlateKind.ROWS, 0)
LEVEL_PLATE = Plate(PlateKind.LEVELS, "group")

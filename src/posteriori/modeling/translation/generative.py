"""Translation of a model in which the observed variables are latent, with the rows and elements of their data."""

from __future__ import annotations

from posteriori.compiler.graph.node import Shape
from posteriori.compiler.graph.plates import Plate
from posteriori.modeling.binding.input_keys import GroupingFactor
from posteriori.modeling.notation.parser import Statement
from posteriori.modeling.translation.translator import Translator


class GenerativeTranslator(Translator):
    """Translates the joint distribution of the latent variables and the observations, given only the inputs."""

    def is_data(self, name: str) -> bool:
        return super().is_data(name) and name not in self.parsed_model.statements

    def translate_axes(self, statement: Statement) -> tuple[Plate | None, GroupingFactor, Shape]:
        plate, factor, shape = super().translate_axes(statement)
        layout = self.binding.layouts.get(statement.name)
        if layout is None or (shape and shape != layout.shape):  # a declared vector is observed as one column
            return plate, factor, shape
        if statement.name in self.parsed_model.multivariate_names:
            return layout.plate if layout.shape else None, factor, shape
        return layout.plate, factor, layout.shape

"""Matplotlib plots of results. This package is imported only when a plot is requested."""

from posteriori.presentation.plots.panels import build_charts, build_figure, plot_result, save_plots

__all__ = ["build_charts", "build_figure", "plot_result", "save_plots"]

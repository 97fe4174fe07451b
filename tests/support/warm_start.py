"""A spy on the mode search, for the tests of warm starts."""

from posteriori.inference.optimization import mode_search


def record_start_points(monkeypatch):
    """Return a list that receives the start points of every later Newton maximization."""
    start_points = []
    maximize = mode_search.maximize_from_starts

    def record_and_maximize(*args):
        start_points.append(args[1])
        return maximize(*args)

    monkeypatch.setattr(mode_search, "maximize_from_starts", record_and_maximize)
    return start_points

"""Write the reference files that every later release must be able to load. Their data are synthetic.

The script writes only the files that are missing. A file that a release has written is never regenerated.
"""

from pathlib import Path

from posteriori import Model

# Maps a file stem to (model text, arguments of the saved fit, rows for an update after loading).
REFERENCE_FILES = {
    "counts": ("r ~ Gamma(2, 1)\nk ~ Poisson(r)", {"k": [3, 4]}, {"k": 5}),
    "coin": ("p ~ Beta(2, 3)\nk ~ Binomial(n, p)", {"k": [1, 3], "n": 5}, {"k": 2, "n": 9}),
    "die": ("p ~ Dirichlet([1, 1, 1])\nc ~ Categorical(p)", {"c": [0, 2, 2]}, {"c": 1}),
    "limit": ("t ~ Pareto(2, 0.1)\nx ~ Uniform(0, t)", {"x": [1, 2.5]}, {"x": 2}),
    "noise": ("m ~ Normal(0, 5)\ns ~ HalfNormal(2)\nx ~ Normal(m, s)", {"x": [1, 2.5, 2]}, {"x": 3}),
    "line": (
        "a ~ Normal(0, 10)\nb ~ Normal(0, 10)\ny ~ Normal(a + b * (x - mean(x)), 1)",
        {"x": [1, 2, 3], "y": [1, 3, 4]},
        {"x": 4, "y": 7},
    ),
    "rows": ("m ~ Normal(0, 30)\ny ~ Cauchy(m, 0.2)", {"y": [9.0, 8.6, 9.4]}, {"y": 9.1}),
    "groups": (
        "p ~ Beta(2, 3)\nk ~ Binomial(n, p)",
        {"shop": ["north", "007", "north"], "k": [1, 2, 3], "n": 5, "by": "shop"},
        {"shop": "007", "k": 1},
    ),
}

if __name__ == "__main__":
    for stem, (model_text, fit_arguments, _) in REFERENCE_FILES.items():
        path = Path(__file__).with_name(f"{stem}.posterior")
        if not path.exists():
            Model.parse(model_text).posterior(**fit_arguments).save(path)

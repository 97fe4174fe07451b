"""The graph functions with which a distribution family writes its formulas.

They take nodes or numbers and return nodes, which also support `+`, `-`, `*`, `/` and `**`. Gradients and native code
are derived from the resulting graph, so a formula cannot use NumPy functions or branch on a node with `if`: use
`where` with `less`, `less_equal` or `equal`.
"""

from posteriori.compiler.graph.elementwise import (
    absolute,
    atan,
    equal,
    exp,
    expm1,
    floor,
    less,
    less_equal,
    log,
    log1mexp,
    log1p,
    logaddexp,
    logistic,
    maximum,
    minimum,
    multiply_no_nan,
    softplus,
    sqrt,
    square,
    tan,
    tanh,
    where,
    xlogy,
)
from posteriori.compiler.graph.node import Node, constant
from posteriori.compiler.graph.special import lgamma, log_beta, log_choose, log_ndtr
from posteriori.distributions.family import broadcast_like, logit

__all__ = [
    "Node",
    "absolute",
    "atan",
    "broadcast_like",
    "constant",
    "equal",
    "exp",
    "expm1",
    "floor",
    "less",
    "less_equal",
    "lgamma",
    "log",
    "log1mexp",
    "log1p",
    "log_beta",
    "log_choose",
    "log_ndtr",
    "logaddexp",
    "logistic",
    "logit",
    "maximum",
    "minimum",
    "multiply_no_nan",
    "softplus",
    "sqrt",
    "square",
    "tan",
    "tanh",
    "where",
    "xlogy",
]

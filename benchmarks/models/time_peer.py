"""Time NumPyro or PyMC on one model, with 4 chains in double precision.

    python time_peer.py numpyro|pymc MODEL SIZE [DRAWS]

NumPyro compiles a whole chain and maps it over four devices. PyMC reuses nutpie's compiled model and its disk cache.
Both initialize near the centers of the priors. A JSON line follows each stage, so that run.py can time out any stage.
"""

import itertools
import json
import sys
import time
from functools import partial

import numpy as np
import peer_models
from applied_models import MODELS

CHAIN_COUNT = 4
GIBBS_MODELS = {"fault_network"}  # These have discrete latent variables that are not marginalized.
MIN_DRAWS_FOR_DEFAULT_WARMUP = 400  # A shorter PyMC run has as many warmup iterations as draws.
BATCHES_PER_CHAIN = 8
T_QUANTILE = 2.04  # the 97.5% quantile of Student's t with 31 degrees of freedom, for 32 batches


class NumPyroBackend:
    """The NumPyro implementation of the backend interface that peer_models.py describes."""

    def __init__(self):
        import jax
        import numpyro

        numpyro.set_host_device_count(CHAIN_COUNT)
        numpyro.enable_x64()
        self.jax = jax
        self.numpyro = numpyro
        self.xp = jax.numpy
        self.asarray = jax.numpy.asarray
        self.softplus = jax.nn.softplus
        self.logsumexp = jax.nn.logsumexp
        self.erfc = jax.lax.erfc
        self.add_deterministic = numpyro.deterministic
        self.term_indices = itertools.count()

    def make_distribution(self, family, *parameters):
        distributions = self.numpyro.distributions
        constructors = {
            "Logit": distributions.BernoulliLogits,
            "NegativeBinomial": distributions.NegativeBinomial2,
            "Flat": partial(distributions.ImproperUniform, distributions.constraints.real, (), ()),
            "HalfFlat": partial(distributions.ImproperUniform, distributions.constraints.positive, (), ()),
        }
        return (constructors.get(family) or getattr(distributions, family))(*parameters)

    def sample(self, name, family, *parameters, size=None):
        distribution = self.make_distribution(family, *parameters)
        return self.numpyro.sample(name, distribution.expand([size]) if size else distribution)

    def log_density(self, value, family, *parameters):
        return self.make_distribution(family, *parameters).log_prob(self.asarray(value))

    def observe(self, value, family, *parameters):
        name = f"term{next(self.term_indices)}"
        self.numpyro.sample(name, self.make_distribution(family, *parameters), obs=self.asarray(value))

    def add_factor(self, log_densities):
        self.numpyro.factor(f"term{next(self.term_indices)}", log_densities.sum())

    def build_sampler(self, name, data, variable_names, draw_count):
        """Return a function from a seed to the draws of `variable_names`, with shape (chain, draw, ...)."""
        jax, infer = self.jax, self.numpyro.infer

        def define_model():
            self.term_indices = itertools.count()  # Site names must be the same in every trace.
            peer_models.define_model(name, self, data)

        is_dense = name in peer_models.DENSE_MASS_MODELS
        kernel = infer.NUTS(define_model, dense_mass=is_dense, init_strategy=infer.init_to_median)
        if name in GIBBS_MODELS:
            kernel = infer.DiscreteHMCGibbs(kernel, modified=True)

        @jax.pmap
        def run_chains(key):
            mcmc = infer.MCMC(kernel, num_warmup=draw_count, num_samples=draw_count, progress_bar=False)
            mcmc.run(key)
            return {variable: mcmc.get_samples()[variable] for variable in variable_names}

        return lambda seed: jax.device_get(run_chains(jax.random.split(jax.random.key(seed), CHAIN_COUNT)))


class PyMCBackend:
    """The PyMC implementation of the backend interface that peer_models.py describes."""

    def __init__(self):
        import pymc
        import pytensor.tensor as pt

        self.pm = pymc
        self.xp = pt
        self.asarray = pt.as_tensor
        self.softplus = pt.softplus
        self.logsumexp = pt.logsumexp
        self.erfc = pt.erfc
        self.add_deterministic = pymc.Deterministic
        self.term_indices = itertools.count()

    def sample(self, name, family, *parameters, size=None):
        return getattr(self.pm, family)(name, *parameters, shape=size)

    def log_density(self, value, family, *parameters):
        return self.pm.logp(getattr(self.pm, family).dist(*parameters), value)

    def observe(self, value, family, *parameters):
        keywords = {"Logit": ["logit_p"], "BetaBinomial": ["alpha", "beta", "n"]}.get(family, [])
        constructor = getattr(self.pm, "Bernoulli" if family == "Logit" else family)
        name = f"term{next(self.term_indices)}"
        constructor(name, *parameters[len(keywords) :], **dict(zip(keywords, parameters)), observed=value)

    def add_factor(self, log_densities):
        self.pm.Potential(f"term{next(self.term_indices)}", log_densities.sum())

    def build_sampler(self, name, data, variable_names, draw_count):
        """Return a function from a seed to the draws of `variable_names`, with shape (chain, draw, ...)."""
        import nutpie
        from threadpoolctl import threadpool_limits

        pm = self.pm
        options = {"chains": CHAIN_COUNT, "draws": draw_count, "cores": 2}
        if draw_count < MIN_DRAWS_FOR_DEFAULT_WARMUP:
            options["tune"] = draw_count
        with pm.Model() as model:
            peer_models.define_model(name, self, data)
            if name in GIBBS_MODELS:
                steps = [pm.NUTS(model.continuous_value_vars), pm.BinaryGibbsMetropolis(model.discrete_value_vars)]
                options |= {"progressbar": False, "compute_convergence_checks": False}
                return lambda seed: pm.sample(model=model, step=steps, random_seed=seed, **options).posterior
        compiled_model = nutpie.compile_pymc_model(model, var_names=list(variable_names))
        threadpool_limits(1, "blas")  # The chains already use every core.
        options |= {"adaptation": "low_rank" if name in peer_models.DENSE_MASS_MODELS else "diag", "save_warmup": False}
        return lambda seed: nutpie.sample(compiled_model, seed=seed, progress_bar=False, **options).posterior


def print_json(**fields):
    print(json.dumps(fields), flush=True)


def estimate_monte_carlo_error(draws):
    """Estimate the 95% error of the mean or the sd, whichever is larger, in sds, by the method of batch means.

    `draws` has shape (chain, draw).
    """
    z_scores = (draws - draws.mean()) / draws.std()
    usable_draw_count = z_scores.shape[1] // BATCHES_PER_CHAIN * BATCHES_PER_CHAIN
    batches = z_scores[:, :usable_draw_count].reshape(BATCHES_PER_CHAIN * CHAIN_COUNT, -1)
    sd_of_means = batches.mean(1).std(ddof=1)
    sd_of_sds = np.square(batches).mean(1).std(ddof=1) / 2  # delta method
    return T_QUANTILE * max(sd_of_means, sd_of_sds) / len(batches) ** 0.5


def main(peer, name, size, draw_count="1000"):
    applied_model = MODELS[name]
    backend = {"numpyro": NumPyroBackend, "pymc": PyMCBackend}[peer]()
    # "b[2]" becomes ("b", "2"), and "sigma" becomes ("sigma", "").
    elements = {parameter: parameter.rstrip("]").partition("[")[::2] for parameter in applied_model.parameters}
    variable_names = {variable for variable, _ in elements.values()}
    sample = backend.build_sampler(name, applied_model.simulate_data(int(size)), variable_names, int(draw_count))
    print_json(ready_at=time.time())

    def fit_and_summarize(seed):
        samples = sample(seed)
        draws = {
            parameter: np.asarray(samples[variable], float)[..., int(index) if index else slice(None)]
            for parameter, (variable, index) in elements.items()
        }
        return draws, {parameter: [values.mean(), values.std(ddof=1)] for parameter, values in draws.items()}

    draws, moments = fit_and_summarize(1)
    print_json(fitted_at=time.time(), moments=moments, error=max(map(estimate_monte_carlo_error, draws.values())))
    start = time.perf_counter()
    fit_and_summarize(2)
    print_json(refit=time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Time NumPyro's NUTS on one workload: 4 chains of 1,000 warmup iterations and 1,000 draws, in float64.

The function `define_NAME` is the model of the workload NAME. For change_point, NUTS runs inside `DiscreteHMCGibbs`.
One whole chain is compiled and mapped over four CPU devices, so a refit compiles nothing.
The variant "bounded" rewrites meeting with theta > max(x), and "dense" adapts a dense mass matrix.
JAX keeps no disk cache unless JAX_COMPILATION_CACHE_DIR is set.
"""

import os
from functools import partial

import harness
import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro import sample
from numpyro.infer import MCMC, NUTS, DiscreteHMCGibbs

# Warmup iterations per chain.
WARMUP_COUNT = 1000


def sample_normal_vector(name, size, loc=0.0, scale=1.0):
    return sample(name, dist.Normal(loc, scale).expand([size]))


def define_meeting(data, lower=0.0):
    theta = sample("theta", dist.Uniform(lower, 1))
    sample("x", dist.Uniform(0, theta), obs=jnp.asarray(data["x"]))


def define_coin(data):
    sample("k", dist.Binomial(data["n"], sample("p", dist.Beta(2, 2))), obs=data["k"])


def define_lognormal(data):
    mu = sample("mu", dist.Normal(0, 10))
    sigma = sample("sigma", dist.HalfNormal(2))
    sample("y", dist.LogNormal(mu, sigma), obs=data["y"])


def define_bioassay(data):
    log_odds = sample("a", dist.Normal(0, 10)) + sample("b", dist.Normal(0, 20)) * data["dose"]
    sample("deaths", dist.Binomial(data["animals"], logits=log_odds), obs=data["deaths"])


def define_weibull(data):
    shape = sample("shape", dist.LogNormal(0, 1))
    scale = sample("scale", dist.LogNormal(2, 2))
    is_censored = data["censored"] == 1
    sample("t", dist.Weibull(scale, shape), obs=data["t"][~is_censored])
    numpyro.factor("survival", -jnp.sum((data["t"][is_censored] / scale) ** shape))


def define_robust_line(data):
    mu = sample("a", dist.Normal(0, 10)) + sample("b", dist.Normal(0, 10)) * data["x"]
    nu = sample("nu", dist.Gamma(2, 0.1))
    sigma = sample("sigma", dist.HalfNormal(5))
    sample("y", dist.StudentT(nu, mu, sigma), obs=data["y"])


def define_change_point(data):
    switch = sample("switch", dist.DiscreteUniform(0, 110))
    early = sample("early", dist.Exponential(1))
    late = sample("late", dist.Exponential(1))
    sample("count", dist.Poisson(jnp.where(data["year"] < switch, early, late)), obs=data["count"])


def define_kidiq(data):
    b = sample("b", dist.ImproperUniform(dist.constraints.real, (), (4,)))
    high_school, iq = data["mom_hs"], data["mom_iq"]
    mu = b[0] + b[1] * high_school + b[2] * iq + b[3] * (high_school * iq)
    sample("kid_score", dist.Normal(mu, sample("sigma", dist.HalfCauchy(2.5))), obs=data["kid_score"])


def define_big_regression(data):
    mu = sample("a", dist.Normal(0, 10)) + jnp.dot(data["X"], sample_normal_vector("b", 10, scale=10))
    sample("y", dist.Normal(mu, sample("sigma", dist.HalfNormal(5))), obs=data["y"])


def define_wells(data):
    log_odds = sample("a", dist.Normal(0, 10)) + jnp.dot(data["X"], sample_normal_vector("b", 4, scale=10))
    sample("switched", dist.Bernoulli(logits=log_odds), obs=data["switched"])


def define_eight_schools(data):
    theta = sample("mu", dist.Normal(0, 5)) + sample("tau", dist.HalfCauchy(5)) * sample_normal_vector("z", 8)
    sample("y", dist.Normal(theta, data["se"]), obs=data["y"])


def define_radon(data):
    a = sample("mu_a", dist.Normal(0, 10)) + sample("sigma_a", dist.HalfNormal(1)) * sample_normal_vector("z", 85)
    mu = a[data["county"]] + sample("b", dist.Normal(0, 10)) * data["floor"]
    sample("log_radon", dist.Normal(mu, sample("sigma", dist.HalfNormal(1))), obs=data["log_radon"])


def define_hier_logistic(data):
    # With 100 rows a group, the centered parameterization is the more efficient one.
    a = sample_normal_vector("a", 200, sample("mu_a", dist.Normal(0, 5)), sample("sigma_a", dist.HalfNormal(2)))
    log_odds = a[data["group"]] + jnp.dot(data["X"], sample_normal_vector("b", 5, scale=5))
    sample("y", dist.Bernoulli(logits=log_odds), obs=data["y"])


def build_sampler(arguments, data):
    """Return a function from a seed to the samples by variable name and the number of divergent transitions."""
    if arguments.variant == "bounded":
        model = partial(define_meeting, lower=data["x"].max())
    else:
        model = globals()[f"define_{arguments.workload}"]
    kernel = NUTS(partial(model, data), dense_mass=arguments.variant == "dense")
    divergence_field = "diverging"
    if arguments.workload == "change_point":
        kernel = DiscreteHMCGibbs(kernel)
        divergence_field = "hmc_state.diverging"

    @jax.pmap
    def run_chains(key):
        mcmc = MCMC(kernel, num_warmup=WARMUP_COUNT, num_samples=harness.DRAW_COUNT, progress_bar=False)
        mcmc.run(key, extra_fields=(divergence_field,))
        return mcmc.get_samples(), mcmc.get_extra_fields()[divergence_field].sum()

    def sample_posterior(seed):
        keys = jax.random.split(jax.random.key(seed), harness.CHAIN_COUNT)
        samples, divergence_counts = jax.device_get(run_chains(keys))
        return samples, divergence_counts.sum()

    return sample_posterior


def main():
    arguments = harness.parse_arguments(__doc__, ["default", "bounded", "dense"])
    if arguments.workload == "big_regression":
        # With jaxlib 0.12.2's default fusion this fit exhausts 23 GB of memory.
        os.environ["XLA_FLAGS"] = "--xla_cpu_experimental_ynn_fusion_type="
    numpyro.set_host_device_count(harness.CHAIN_COUNT)
    numpyro.enable_x64()
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    harness.time_peer("numpyro", arguments, build_sampler)


if __name__ == "__main__":
    main()

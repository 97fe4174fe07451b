"""Check the library's stated error and its calibration on randomly generated models. See docs/calibration.md.

Posterior means and sds are compared with independent reference values, and the ranks of the true parameter values are
tested for uniformity (simulation-based calibration; Cook, Gelman and Rubin, 2006; Talts et al., 2018).
"""

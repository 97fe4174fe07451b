"""The No-U-Turn Sampler, with warm-up and bridge sampling for the evidence."""

"""State-space models: their transition form, Kalman filtering, the forward-backward algorithm, and simulation."""

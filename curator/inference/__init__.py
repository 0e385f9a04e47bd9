"""Running stored models on trials: engines, the output cache and thresholds."""

"""Name resolution, audio file verification and leakage detection for trials."""

"""The network learner: gradient training from scratch, or fine-tuning."""

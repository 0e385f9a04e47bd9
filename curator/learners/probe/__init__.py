"""The probe learner: kernel ridge regression on frozen features."""

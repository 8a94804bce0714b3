"""Optimizers, the learning-rate scheduler and the loss scaler."""

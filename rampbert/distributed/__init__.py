"""Multi-process training, applied to a plain model from outside."""

"""Fused operations, each with a dispatch function and a PyTorch reference. dispatch.py selects their backends."""

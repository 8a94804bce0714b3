"""Benchmark the training step on synthetic batches."""

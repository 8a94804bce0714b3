"""Measure, log and plot a run."""

"""Utilities for every layer: errors, logging, files, the Hub and devices."""

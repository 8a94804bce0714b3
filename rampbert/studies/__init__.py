"""Ablation studies, and the comparison of finished runs."""

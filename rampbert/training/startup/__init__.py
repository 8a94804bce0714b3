"""What a run decides before its first step: its config, its parent, its initial model and its kernels."""

"""The Triton backend of attention.py. custom_op.py chooses between the kernels of single_tile.py and tiled.py."""

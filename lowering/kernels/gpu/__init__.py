"""Kernels that multiply tiles in a GPU's workgroup memory, and the choice of their tiling."""

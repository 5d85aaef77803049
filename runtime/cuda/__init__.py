"""Calls on CUDA: one graph launch on the default stream, and tensors shared through DLPack."""

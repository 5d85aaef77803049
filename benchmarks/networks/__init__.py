"""The benchmark models in plain `torch.nn`. Only worker processes import this: torch is slow."""

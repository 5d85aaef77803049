"""From a fused graph to its plan: which buffers there are, and what runs on them in what order.

`graph` drafts it, `sharing` merges buffers, `stages` gathers what may run together, `blocks` gives
the buffers their places, and `placing` writes the plan out. `file` takes a file through them all.
"""

"""Matrix products and attention on a CPU's vector unit."""

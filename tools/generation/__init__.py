"""Generating tokens with a model that keeps a state, and text with a folder from the Hub."""

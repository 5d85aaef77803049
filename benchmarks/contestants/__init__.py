"""One module for each engine. Only the worker that runs an engine imports its module."""

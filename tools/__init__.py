"""The command line, verification and reports."""

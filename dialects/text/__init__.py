"""The text form of a program, which docs/ir.md describes."""

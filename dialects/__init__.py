"""What a program means: shapes, the IR, operators, the text form and the reference evaluator."""

from dotfuse.dialects import ops as ops  # Importing the operators registers them.

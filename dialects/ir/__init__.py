"""The IR: types, shapes, instructions, modules and their evaluation. It imports no operator."""

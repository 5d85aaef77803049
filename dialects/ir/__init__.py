"""The IR: types, shapes, instructions, modules and their evaluation. It defines no operator."""

"""Running the IREE compiler: its steps, the edits between them, its failures and its dumps."""

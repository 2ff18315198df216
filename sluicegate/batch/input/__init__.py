"""Reading task files, in each of their formats."""

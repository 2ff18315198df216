"""The handler that a table of the configuration describes."""

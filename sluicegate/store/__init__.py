"""Temporal as a database: names, stored shapes, reading tasks and jobs, and blobs."""

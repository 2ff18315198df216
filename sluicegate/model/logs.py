"""The logger that all of Sluicegate writes to."""

import logging

log = logging.getLogger("sluicegate")

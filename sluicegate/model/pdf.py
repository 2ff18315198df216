"""Counts the pages of a PDF, since providers charge by them."""

import logging
from typing import IO

from sluicegate.model.files import MOST_PAGES

# It would warn on the terminal of every flaw that it can read past.
logging.getLogger("pypdf").setLevel(logging.CRITICAL)


def count_pages(file: IO[bytes]) -> int | None:
    """None for any other file, and for a PDF that is too damaged to say."""
    file.seek(0)
    if b"%PDF-" not in file.read(1024):
        return None
    from pypdf import PdfReader  # It takes a tenth of a second to import.

    try:
        return min(max(int(PdfReader(file).get_num_pages()), 0), MOST_PAGES) or None
    except Exception:  # Damage shows as errors of every kind, and the provider may yet read it.
        return None

"""The releases that today's code must take over from."""

import pytest

COMMITS = {
    "0.1.0": "2a1f1340a0f0db660c2afcfde510e8486667f01a",
    "0.2.0": "8b788e4734e1e8b2eeb54d6efb51b25a6eef64de",
}
"""Oldest first."""


def since(version):
    return list(COMMITS)[list(COMMITS).index(version) :]


def only_from(*versions):
    """Limits a test that takes the fixture `release` to these."""
    return pytest.mark.parametrize("release", versions, indirect=True)

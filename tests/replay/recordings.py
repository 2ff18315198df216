"""Choosing releases' recordings, and comparing what today's code makes of them."""

import pytest


def number(version):
    return tuple(map(int, version.split(".")))


def releases(parent, since="0.1.0"):
    """Runs a test with each `folder` in `parent`. Today's version has one only once it is out."""
    folders = [each for each in sorted(parent.iterdir()) if number(each.name) >= number(since)]
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: folder.name)


def cut_to(new, old):
    """`new` without the fields, named or at the end of a tuple, that `old` did not have yet."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: cut_to(value, old[key]) for key, value in new.items() if key in old}
    if isinstance(new, list) and isinstance(old, list):
        return [cut_to(*pair) for pair in zip(new, old, strict=False)]
    return new

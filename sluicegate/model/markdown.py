"""Users' text in Temporal's web UI, which renders Markdown."""


def code(text: str, limit: int = 100) -> str:
    """Quote text so that nothing in it is taken for markup. Summaries have little room."""
    plain = "".join(c if c.isprintable() and c not in '`"\\' else "'" for c in text[:limit])
    short = plain.encode()[:limit].decode(errors="ignore")
    return f"`{short}{'' if len(short) == len(text) else '…'}`"

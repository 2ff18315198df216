"""The application's own database: its customers and their plans. Sluicegate counts the rest."""

import hashlib
import secrets
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

PLANS = {
    "free": {"quota": 1, "budget": "50 pages/month"},
    "team": {"quota": 5, "budget": "2000 pages/month"},
    "business": {"quota": 20, "budget": "50000 pages/month"},
}

_FILE = Path(__file__).with_name("customers.db")
_SCHEMA = """
CREATE TABLE IF NOT EXISTS customers (name TEXT PRIMARY KEY, plan TEXT, token_hash TEXT UNIQUE);
"""


def set_plan(name: str, plan: str) -> str | None:
    """Move a customer to a plan. A new customer gets a token, which is returned this once."""
    if _query("UPDATE customers SET plan = ? WHERE name = ? RETURNING name", plan, name):
        return None
    token = secrets.token_urlsafe()
    _query("INSERT INTO customers VALUES (?, ?, ?)", name, plan, _hash(token))
    return token


def find_by_token(token: str) -> str | None:
    rows = _query("SELECT name FROM customers WHERE token_hash = ?", _hash(token))
    return rows[0][0] if rows else None


def terms() -> dict[str, dict[str, Any]]:
    return {name: PLANS[plan] for name, plan in _query("SELECT name, plan FROM customers")}


def _hash(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def _query(statement: str, *values: object) -> list[Any]:
    with closing(sqlite3.connect(_FILE)) as database, database:
        database.executescript(_SCHEMA)
        return database.execute(statement, values).fetchall()

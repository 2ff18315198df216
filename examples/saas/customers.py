"""Customers' tokens and plans. `python customers.py NAME PLAN` sets a plan and prints a token."""

import argparse
import json
import os
from pathlib import Path

from fastapi import Request
from itsdangerous import BadData, URLSafeSerializer

from sluicegate import BlockingClient
from sluicegate.web import Caller

PLANS = json.loads(Path(__file__).with_name("plans.json").read_text())
SIGNER = URLSafeSerializer(os.environ["APP_SECRET"])


async def authenticate(request: Request) -> Caller | None:
    """Stands in for your own sign-in. The tenant is whoever signed in, never a field."""
    try:
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        return Caller.tenant(SIGNER.loads(token))
    except BadData:
        return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("plan", choices=PLANS)
    given = parser.parse_args()
    with BlockingClient.connect() as client:
        client.set_tenants({given.name: PLANS[given.plan]})
        client.retry_many(tenant=given.name, error="over_budget")  # what the old plan refused
    print(SIGNER.dumps(given.name))

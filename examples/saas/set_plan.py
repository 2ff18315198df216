"""Add a customer or change their plan, then bring all tenants in line with the database."""

import argparse

import customers

from sluicegate import BlockingClient

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("customer")
parser.add_argument("plan", choices=customers.PLANS)
arguments = parser.parse_args()

with BlockingClient.connect() as client:
    if token := customers.set_plan(arguments.customer, arguments.plan):
        print(token)
    client.set_tenants(customers.terms(), replace=True)

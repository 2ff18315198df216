"""A seeded simulation of admission, the ledger and tasks' state machines on an unruly network.

A step is one event. The run is a series of episodes, each with limits of its own. An episode ends
by lifting the limits that admit nothing, and must then drain.
"""

import argparse

from tests.simulation.episode import simulate


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    counts = simulate(args.steps, args.seed)
    for name in sorted(name for name in counts if isinstance(name, str)):
        print(f"{counts[name]:>10,} {name}")
    print("No limit was passed, no capacity stayed idle, and nothing stayed held.")


main()

"""Every action, defined once. The client, the commands, the API and the dashboard present these.

`tasks.py` has those that change tasks, and `controls.py` those that change limits and pauses.
`preview.py` fixes the set of tasks that a filter means, and `applying.py` changes only that set.
"""

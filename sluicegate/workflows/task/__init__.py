"""A task's life, as a pure state machine and a workflow that drives it.

`transitions` has the table. Its rows name an event from `events` and an action from `actions`, and
both work on the data in `machine`. An action does no I/O: it leaves `steps` for `driver` to take.
"""

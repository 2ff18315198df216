"""A task's life, as a pure state machine and a workflow that drives it.

`states` has the states, in the order of a life, and `life` the data that outlasts them. A state
does no I/O: it leaves `steps` for `driver` to take.
"""

"""Taking over from an earlier release. The rest of the engine runs only today's format.

No old run is replayed. Its history is read as data, and it is started again from its facts:

- `earlier` recognises the runs and workers of formats 1 and 2, and reads their histories.
- `states` turns the history of an old admission or ledger into today's state.
- `tasks` starts a task again, and `others` any other workflow.
- `takeover` finds the old runs and starts them again, in order.
"""

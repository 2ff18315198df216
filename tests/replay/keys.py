"""The keys of the encrypted recordings. They guard nothing, and must never change."""

import base64

OLD_KEY = base64.urlsafe_b64encode(b"the old key of Sluicegate tests.").decode()
NEW_KEY = base64.urlsafe_b64encode(b"the new key of Sluicegate tests.").decode()

OLD, ROTATED = "RECORDING_KEYS_OLD", "RECORDING_KEYS_ROTATED"
"""For `encryption_keys_env`."""
VARIABLES = {OLD: OLD_KEY, ROTATED: f"{NEW_KEY},{OLD_KEY}"}

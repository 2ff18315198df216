"""Thin, deterministic drivers. docs/architecture.md says how to change them safely."""

from sluicegate.workflows.child import run_task

__all__ = ["run_task"]

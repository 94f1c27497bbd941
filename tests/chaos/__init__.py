"""Faults on purpose. docs/chaos.md says what each module shows."""

"""Whether a running plan should change, and the process that asks now and then."""

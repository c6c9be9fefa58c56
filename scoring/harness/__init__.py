"""The function scorer: tests in one process, the completion in another."""

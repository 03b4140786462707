"""Typed system calls, each with one errno check. Standard library only."""

"""The risk score: how much a command asks of the wall around it. See docs/risk.md."""

from jail.risk.score import assess, assess_python

__all__ = ["assess", "assess_python"]

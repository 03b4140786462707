"""The risk score: how dangerous a command looks before it runs. See docs/risk.md."""

from jail.risk.score import assess, assess_python

__all__ = ["assess", "assess_python"]

"""What a run may see, use and reach. `model.py` declares every key; start there."""

from jail.policy.model import Policy, given, needs_gateway
from jail.policy.storage import redacted, restored, stored

__all__ = ["Policy", "given", "needs_gateway", "redacted", "restored", "stored"]

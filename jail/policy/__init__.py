"""What a run may see, use and reach. `keys.py` declares every key; start there.

`pyjail exec` loads the parsers of its options on every call, so those of the common keys import no
`re`, `typing`, `contextlib` or `collections`. `_collections_abc` is already loaded, by `os`.
"""

from jail.policy.model import Policy, given, needs_gateway, restored
from jail.policy.storage import redacted, stored

__all__ = ["Policy", "given", "needs_gateway", "redacted", "restored", "stored"]

"""A look inside a pickle that the code holds as encoded text. Nothing is unpickled."""

from __future__ import annotations

import base64
import re
import zlib
from contextlib import suppress

from jail.risk.python.calls import Call
from jail.risk.python.syntax import last_name
from jail.risk.scan import BYTES_PER_STEP, HOLE, MAX_SOURCE

DECODERS = {
    "b64decode": base64.urlsafe_b64decode,  # which reads both alphabets
    "b32decode": base64.b32decode,
    "b85decode": base64.b85decode,
    "a85decode": base64.a85decode,
    "hex": bytes.fromhex,
    "hexlify": bytes.fromhex,
}
# A module and a function, as either protocol spells them: on two lines, or as two short strings.
_RUNNER = re.compile(
    rb"(?:os|posix|subprocess|pty|shutil|runpy|builtins|__builtin__)(?:\n|\x94?\x8c.)"
    rb"(?:system|popen|exec|eval|spawn|run|call|check_|getoutput|rmtree|remove|__import__)",
    re.DOTALL | re.IGNORECASE,
)


def names_a_runner(call: Call) -> bool:
    """Whether a literal that the module decodes names a function that runs or deletes things."""
    module = call.module
    call.scan.step(len(module.outline.calls) // 8)
    for node, scope in module.outline.calls:
        name = last_name(node.func)
        for ending, decode in DECODERS.items():
            if name.endswith(ending) and node.args:
                for value in module.values(node.args[0], scope):
                    if HOLE not in value.text:
                        with suppress(ValueError, zlib.error):
                            data = decode(value.text)
                            if data.startswith((b"x", b"\x1f\x8b")):  # zlib or gzip
                                data = zlib.decompressobj(47).decompress(data, MAX_SOURCE)
                            call.scan.step(len(data) // BYTES_PER_STEP)
                            if _RUNNER.search(data):
                                return True
    return False

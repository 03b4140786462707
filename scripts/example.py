"""Look around, and say what can be seen. Run it with and without `pyjail exec --` to compare."""

import getpass
import os
import socket
from pathlib import Path

print("user:      ", getpass.getuser())
print("processes: ", sum(name.isdigit() for name in os.listdir("/proc")))
print("network:   ", *(name for _, name in socket.if_nameindex()))
print("home:      ", *sorted(os.listdir(Path.home())) or ["(empty)"])
print("variables: ", *sorted(os.environ))
Path("hello.txt").write_text("Written by scripts/example.py.\n")
print("wrote:      hello.txt")

import os
import sys

# `-m` puts the current folder first, and a file there would then run outside the jail.
try:
    if not sys.flags.safe_path and sys.path[0] == os.getcwd():
        del sys.path[0]
except FileNotFoundError:
    pass  # it has been deleted, so Python has left it out

from jail.cli import main

main()

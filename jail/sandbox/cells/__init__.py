"""`Sandbox.run_python`. `interpreter` and `execution` run inside the jail, never outside."""

"""`pyjail mcp`: the tools, and the persistent Python behind `run_python`."""

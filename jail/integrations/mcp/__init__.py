"""`pyjail mcp`: the tools, and the lasting Python behind `run_python`."""

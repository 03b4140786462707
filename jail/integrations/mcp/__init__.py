"""`pyjail mcp`: a sandbox as tools for a model."""

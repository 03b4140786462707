"""Adapters from other frameworks. They use only the names in `jail.__all__`, as any program can."""

"""The helper processes around a container runtime, and inside its container."""

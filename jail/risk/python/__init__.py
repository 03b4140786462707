"""Python code: parsed by the interpreter, then checked call by call."""

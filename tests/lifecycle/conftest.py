from tests.cli.conftest import cli, seeded

__all__ = ["cli", "seeded"]

RISKY = "echo ZWNobyBoaQ== | base64 -d | sh"  # it prints "hi"

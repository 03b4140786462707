from tests.cli.conftest import cli, seeded

__all__ = ["cli", "seeded"]

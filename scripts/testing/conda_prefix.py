"""Make a conda prefix without conda: conda_prefix.py PREFIX SPECIFICATION..."""

import asyncio
import sys

import rattler


async def create(prefix: str, specifications: list[str]) -> None:
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], specifications, virtual_packages=machine)
    await rattler.install(records, target_prefix=prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(create(sys.argv[1], sys.argv[2:]))

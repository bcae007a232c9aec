"""Usage: conda.py PREFIX SPEC... Installs conda-forge packages without conda."""

import asyncio
import os
import sys

from rattler import VirtualPackage, install, solve


async def main(prefix, *specs):
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=False)


asyncio.run(main(*sys.argv[1:]))
# rattler's worker threads can crash the interpreter while it shuts down.
os._exit(0)

"""Runs the benchmarks and prints Markdown tables. Start it with `benchmarks/run`."""

import argparse
import os
import platform
import shutil
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # last, so that the installed package is what is timed

from benchmarks import (
    connections,
    credentials,
    files,
    parallel,
    peers,
    remotes,
    scale,
    subagents,
    tools,
    wires,
)
from benchmarks.rig import Rig

peers.MEASURES.append(subagents.waiting_subagents)
peers.MEASURES.extend(tools.MEASURES)
scale.MEASURES.append(connections.new_connections)
scale.MEASURES.append(credentials.credentials)
peers.MEASURES.append(wires.wire_steps)
scale.MEASURES.append(remotes.pushing)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument(
        "tables", nargs="*", default=["peers", "scale", "parallel", "files"], help="any of these"
    )
    parser.add_argument("--only", default="", help="only the measurements with this in their function's name")
    parser.add_argument("--codex", required=True)
    parser.add_argument("--scratch", type=Path, required=True)
    options = parser.parse_args()
    rig = Rig(options.scratch, options.codex)
    kernel = platform.release().split("-")[0]
    print(f"{os.cpu_count()} cores, {platform.machine()}, Linux {kernel}, Python {platform.python_version()}")
    try:
        for module in (peers, scale, parallel, files):
            if module.__name__.split(".")[-1] in options.tables:
                print(f"\n{module.HEADER}\n|{' --- |' * (module.HEADER.count('|') - 1)}", flush=True)
                for measure in module.MEASURES:
                    for row in measure(rig) if options.only in measure.__name__ else ():
                        print("| " + " | ".join(row) + " |", flush=True)
    finally:
        for folder, _, _ in os.walk(options.scratch):  # overlayfs leaves folders of mode 000
            for entry in os.scandir(folder):
                if entry.is_dir(follow_symlinks=False):
                    os.chmod(entry, 0o700)
        shutil.rmtree(options.scratch)


main()

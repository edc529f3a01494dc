"""Runs a command with the stand-in as its CUDA driver."""

import argparse
import os

from tools.cuda_stand_in.building import environment


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.cuda_stand_in", description=__doc__)
    parser.add_argument(
        "--card", action="append", help="such as sm_75, sm_89 or sm_90, the default; repeat it for more"
    )
    parser.add_argument("--log", metavar="FILE", help="append each call of the driver to this file")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not options.command:
        parser.error("give a command to run")
    variables = environment(options.card or ["sm_90"])
    if options.log:
        variables["CUDA_STAND_IN_LOG"] = os.path.abspath(options.log)
    os.execvpe(options.command[0], options.command, variables)


if __name__ == "__main__":
    main()

"""`python -m nbsafeloader`: the commands `run` and `demo`."""

import argparse
import sys

_RUN_USAGE = "python -m nbsafeloader run (SCRIPT | -m MODULE) [ARGS ...]"


def main(words: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m nbsafeloader")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="run the quickstart notebook in a real kernel")
    summary = "run an unchanged script or module as Python would, with the shim installed"
    runner = commands.add_parser("run", help=summary, description=summary, usage=_RUN_USAGE)
    match words:  # not argparse, which would take the script's options and its `--` for ours
        case ["run", "-m", module, *arguments]:
            from nbsafeloader.run import run_module

            run_module(module, arguments)
        case ["run", joined, *arguments] if joined.startswith("-m") and joined[2:]:
            main(["run", "-m", joined[2:], *arguments])
        case ["run", script, *arguments] if not script.startswith("-"):
            from nbsafeloader.run import run_script

            run_script(script, arguments)
        case ["run", *rest] if rest not in (["-h"], ["--help"]):
            runner.error("name a script, or -m and a module. Python's options go before its -m.")
        case _:
            parser.parse_args(words)
            from nbsafeloader.jupyter import demo

            sys.exit(demo.main())


if __name__ == "__main__":
    main(sys.argv[1:])

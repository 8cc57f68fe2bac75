"""python -m nbsafeloader demo"""

import argparse
import sys

from nbsafeloader.jupyter import demo

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m nbsafeloader")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="run the quickstart notebook in a real kernel")
    parser.parse_args()
    sys.exit(demo.main())

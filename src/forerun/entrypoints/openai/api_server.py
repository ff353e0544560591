"""`python -m forerun.entrypoints.openai.api_server` is `forerun serve`."""

import sys

from forerun.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))

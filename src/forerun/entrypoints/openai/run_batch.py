"""`python -m forerun.entrypoints.openai.run_batch` is `forerun run-batch`."""

import sys

from forerun.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["run-batch", *sys.argv[1:]]))

"""`python -m benchmarks.commands [NAME ...]`: the table of commands, or only the rows of some, as in `patch-small`."""

import os
import sys

if __name__ == "__main__":
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    from benchmarks.commands.table import commands

    print(*commands(sys.argv[1:]), sep="\n")

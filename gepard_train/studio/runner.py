"""A job's own process: `python -m gepard_train.studio.runner RECORD COMMAND key=value ...`

It is the command line, and a record of how it ended, for a studio that may not be running by then.
"""

import os
import signal
import sys
from pathlib import Path

from gepard_train import files
from gepard_train.commands import cli

FORMAT_VERSION = 1


def main() -> None:
    path = Path(sys.argv.pop(1))
    # A process that a shell started in the background inherits an ignored SIGINT, and that is how a job is stopped.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    record = {"format_version": FORMAT_VERSION, "pid": os.getpid(), "arguments": sys.argv[1:]}
    status = 1
    try:
        files.write_json(path, record | {"status": None})
        cli.main()
        status = 0
    except SystemExit as leaving:
        status = int(leaving.code or 0)
    finally:
        files.write_json(path, record | {"status": status})


if __name__ == "__main__":
    main()

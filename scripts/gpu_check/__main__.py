"""What only a GPU can show, with no downloads: `make gpu-check`, or `python scripts/gpu_check` beside any torch."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # So that nothing of ours has to be installed.
    sys.path[:1] = [str(Path(__file__).resolve().parents[up]) for up in (1, 2)]
    from gpu_check.runner import main

    sys.exit(main())

"""What only a GPU can show, with no downloads. Run `make gpu-check`, or `python scripts/gpu_check` in any environment."""

import sys
from pathlib import Path

# So that nothing of ours has to be installed.
sys.path[:1] = [str(Path(__file__).resolve().parents[up]) for up in (1, 2)]

from gpu_check.runner import main

if __name__ == "__main__":
    sys.exit(main())

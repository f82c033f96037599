"""The `ebbkv` command: starts the executable that the wheel carries."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    # Python ignores this signal, and the executable would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    executable = Path(__file__).with_name("ebbkv")
    if not executable.is_file():
        sys.exit("ebbkv: only the installed package has the command; a build has build/bin/ebbkv")
    os.execv(executable, ["ebbkv", *sys.argv[1:]])


if __name__ == "__main__":
    main()

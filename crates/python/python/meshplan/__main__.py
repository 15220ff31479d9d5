"""The `meshplan` command."""

import signal
import sys

from meshplan import _native


def main() -> None:
    # Python's own handler would act only once the command had returned.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.run(["meshplan", *sys.argv[1:]]))


if __name__ == "__main__":
    main()

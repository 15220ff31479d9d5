"""How a script gets its arguments, and hands back its result."""

import json
import os
import sys
from pathlib import Path

ARGUMENTS = [json.loads(argument) for argument in sys.argv[1:]]


def report(rank, result):
    (Path(os.environ["OUT"]) / str(rank)).write_text(json.dumps(result))


def fields_of(error):
    return {"type": type(error).__name__, "text": str(error), **vars(error)}

"""A process that compares answers with math-verify: a JSON pair a line in, and true or false a line out.

math-verify times itself with signals, which only a main thread gets, and SymPy can take any amount of
memory for what a model writes. Neither belongs in the process that holds the model.
"""

import json
import logging
import resource
import sys
from contextlib import redirect_stdout, suppress

from math_verify import parse, verify

_MEMORY_BYTES = 4 << 30


def main() -> None:
    logging.disable()
    with suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    for line in sys.stdin:
        with redirect_stdout(sys.stderr):
            expected, given = map(parse, json.loads(line))
            same = verify(expected, given)
        print(json.dumps(same), flush=True)


if __name__ == "__main__":
    main()

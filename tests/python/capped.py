"""Runs `tiercel` commands under caps on CPU time and memory, each in a fork of one process.

It reads a command's arguments from each line of its input, and answers with a line, both in JSON.
"""

import json
import os
import resource
import sys
import tempfile

from tiercel import cli

CPU_SECONDS = 10
WRITABLE_BYTES = 2 << 30


def run(arguments):
    with tempfile.TemporaryFile() as output:
        if (child := os.fork()) == 0:
            resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
            resource.setrlimit(resource.RLIMIT_DATA, (WRITABLE_BYTES, WRITABLE_BYTES))
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
            sys.exit(cli.main(arguments))
        _, status, usage = os.wait4(child, 0)
        output.seek(0)
        return os.waitstatus_to_exitcode(status), output.read().decode(), usage.ru_maxrss * 1024


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(run(json.loads(line))), flush=True)

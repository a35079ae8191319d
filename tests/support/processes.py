"""Run code in a process of its own."""

import os
import subprocess
import sys
import textwrap


def run_python(code, *arguments, **environment):
    """Returns what the code printed."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def peak_memory(code, *arguments):
    """The most bytes that a process held while it ran the code."""
    # The peak that getrusage reports would include that of the parent.
    report = "\nprint(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    return 1024 * int(run_python(textwrap.dedent(code) + report, *arguments).split()[-1])

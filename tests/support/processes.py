"""Run code in a process of its own."""

import multiprocessing
import os
import subprocess
import sys
import textwrap
from pathlib import Path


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


def added_memory(work):
    """The most bytes that `work` adds to what a forked child holds."""

    def status(name):
        return 1024 * int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0])

    def measure(results):
        Path("/proc/self/clear_refs").write_text("5")  # This forgets the parent's peak.
        before = status("VmRSS")
        work()
        results.put(status("VmHWM") - before)

    context = multiprocessing.get_context("fork")
    child = context.Process(target=measure, args=[results := context.SimpleQueue()])
    child.start()
    child.join()
    assert child.exitcode == 0
    return results.get()

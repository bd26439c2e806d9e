"""Adds a line to the file $TEST_LAUNCHES at exit, with how many of our kernels were launched.

`make test-gpu` has every Python of its environment import this as it starts.
"""

import atexit
import os
import sys


@atexit.register
def _report():
    extension, path = sys.modules.get("collectives._C"), os.environ.get("TEST_LAUNCHES")
    if extension and path:
        with open(path, "a") as file:
            print(extension.cuda_launches(), file=file)

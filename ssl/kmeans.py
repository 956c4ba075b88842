"""`python -m ssl.kmeans`."""

import runpy

from zipssl.cli import drop_working_directory

if __name__ == "__main__":
    drop_working_directory()
    runpy.run_module("kmeans.command", run_name="__main__", alter_sys=True)

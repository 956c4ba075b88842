"""`python -m ssl.kmeans`."""

import runpy

if __name__ == "__main__":
    runpy.run_module("kmeans.command", run_name="__main__", alter_sys=True)

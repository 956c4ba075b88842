"""`python -m ssl.pretrain`."""

import runpy

if __name__ == "__main__":
    runpy.run_module("zipssl.pretrain.command", run_name="__main__", alter_sys=True)

"""The work of `manifests.check`."""

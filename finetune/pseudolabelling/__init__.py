"""The steps of `zipssl pseudolabel`."""

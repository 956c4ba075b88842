"""The work of `manifests.prepare`: gather, measure, merge, hold out."""

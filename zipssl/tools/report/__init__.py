"""`zipssl report`: runs on one HTML page."""

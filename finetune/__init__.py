"""The fine-tuning task, and the commands train, decode, transcribe and export."""

"""The bytes of audio, wherever they lie: in a file, an archive or an object store."""

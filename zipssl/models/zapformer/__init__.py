"""The Zapformer: the Zipformer's successor, as it stands in icefall's pull request 2082 at commit 7e077af."""

"""The release's number. It has a file to itself, so that any module can import it."""

__version__ = "0.4.0"

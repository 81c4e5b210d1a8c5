"""Training under Lightning, for the command line. Internal: its options are public as `structeg fit`'s flags."""

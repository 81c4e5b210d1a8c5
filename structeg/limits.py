"""Limits on input. Past one, the refusal is immediate. docs/formats.md lists them."""

LONGEST_LINE = 20_000_000  # characters
LONGEST_SENTENCE = 20_000  # tokens, for taggers
LONGEST_PARSE = 500  # words, for parsers; their time grows with the cube
DEEPEST_TREE = 5_000  # open brackets
MOST_LABELS = 1_000
MEMORY_SHARE = 0.5  # of the memory that the process may use, for the duals and the vectors of weights
LARGEST_JUNCTION_TREE = 2**27  # table entries for a batch; inference takes about 32 bytes for each

"""File formats, corpora, saved models and their migrations. Internal, and free of torch."""

"""Examples to read and to copy. They are no part of the public interface."""

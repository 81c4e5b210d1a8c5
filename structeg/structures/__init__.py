"""The Structure contract and each structure. Import them from `structeg`."""

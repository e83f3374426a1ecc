"""The parts of an export: which tensors go where, the frozen ones, and the files on disk."""

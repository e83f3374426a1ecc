"""Bounds on what a run may hold. They lie above anything real, and keep bad bytes cheap."""

MAX_FRAGMENTS = 1024
MAX_LEARNERS = 4096
MAX_ID_BYTES = 64
MAX_SAMPLES = 1 << 40
MAX_TENSORS = 100_000
MAX_PARAMETERS = 1 << 40
MAX_MANIFEST_BYTES = 64 << 20
MAX_RECORD_BYTES = 4 << 20
MAX_NOTE_BYTES = 64 << 10
MAX_HEADER_BYTES = 32 << 20
MAX_SLOTS = 4

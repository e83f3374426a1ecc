"""The parts of ``gradientmail launch``."""

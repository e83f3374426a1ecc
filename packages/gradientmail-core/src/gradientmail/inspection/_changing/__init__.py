"""Making something from a run, or removing something: export, pins, fork and gc."""

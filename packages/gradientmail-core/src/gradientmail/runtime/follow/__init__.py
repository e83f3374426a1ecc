"""Keeping up with the run: its records, open rounds, replicas, leases and keyframes."""

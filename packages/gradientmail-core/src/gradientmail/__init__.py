"""Train one model on machines that cannot reach each other."""

"""Speed, memory and quality, as counts and as ratios taken in one run."""

"""``python -m gradientmail``."""

from gradientmail.cli import main

main()

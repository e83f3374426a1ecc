"""Proving that a run or an exported file is whole: verify, and receipts."""

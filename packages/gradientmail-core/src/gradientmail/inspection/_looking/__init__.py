"""Looking at a run or a store: status, report and doctor."""

"""Block statistics, for reductions over any range without a scan."""

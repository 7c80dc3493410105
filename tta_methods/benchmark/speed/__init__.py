"""`tta-bench speed`: throughput and latency, compared with the reference engine `plain`."""

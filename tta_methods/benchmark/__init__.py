"""Benchmarks on labeled streams: experiments, sweeps, tuning and speed measurements."""

"""The stream loop, and the builders of models and methods, shared by benchmarks and deployment."""

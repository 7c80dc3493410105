"""Devices, precision, random numbers, optimizers and the execution of a step."""

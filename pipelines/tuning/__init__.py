"""Measuring the tilings of each product on a device, and keeping the winners."""

"""Runs a program that was written for other attention kernels on anyhead's."""

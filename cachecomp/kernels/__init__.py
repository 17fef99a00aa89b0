"""Kernels, and the plain data that tells them what to do."""

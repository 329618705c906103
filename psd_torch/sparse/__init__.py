"""Dictionaries, lasso solvers and encoders."""

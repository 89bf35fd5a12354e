"""Reads data files and Hub data sets as problems."""

"""Ops that make, move and pick elements. Their public names are at the top of the package."""

"""Variables and the ops that change them. Their public names are at the top of the package."""

"""The scripted jobs read no model and no data, so there is nothing to download."""

"""A package for each training command, with the data, recipe, scores and kind of model that only it uses."""

"""Run the versions of a model: the plain one and the one under a recipe, on any device."""

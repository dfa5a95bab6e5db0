"""Inside the ranks: apply a recipe, observe the model, compare, and produce a verdict."""

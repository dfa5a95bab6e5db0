"""What runs: the plain model, a case under a recipe, training steps; and the devices that they run on."""

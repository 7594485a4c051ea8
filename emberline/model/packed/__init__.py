"""What the lean and hooked paths share on every device, with no torch: a step, its runner, the weights."""

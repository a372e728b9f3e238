"""From tensors to a launch: plan, compile, launch."""

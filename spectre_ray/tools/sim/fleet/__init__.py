"""A fleet under traffic, in simpy, steered by the real placement, routing and scaling."""

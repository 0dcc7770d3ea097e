"""Commands that measure and rehearse a fleet. They sit on top of the product."""

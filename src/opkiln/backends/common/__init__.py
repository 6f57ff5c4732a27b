"""What the back ends share: the interface, constants, scheduling, arithmetic and host steps."""

"""Ways to multiply. `base` states the contract, and `choice` picks one for a product."""

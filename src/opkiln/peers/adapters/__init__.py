"""An *adapter* opens models in one runtime. `base` has the interface, and `registry` finds one by name."""

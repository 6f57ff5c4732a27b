"""One module a command. Each has a function of its own name, whose parameters are the command's flags."""

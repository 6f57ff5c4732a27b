"""From scheduled steps to bytecode, and the native routines that run it."""

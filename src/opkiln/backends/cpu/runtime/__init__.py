"""Runs plans. It imports nothing of the compiler.

plan        the data that the compiler produces
plan_file   saves and loads that data
bytecode    the instructions and slots in it
binding     fills in a plan's addresses, through `linker` and `pool`
frame       one call: Python's side of the native loop
"""

"""The command line. Most commands only call the `Lake` method of the same name, and print its result."""

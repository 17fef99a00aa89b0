"""What the commands init, inspect, preview and bench do. It may use both the compiler and the loader."""

"""The `rgpr` command. It knows notebooks only as files."""

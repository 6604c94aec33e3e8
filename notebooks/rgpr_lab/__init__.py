"""What only the notebooks need: data, networks, training, published numbers, plots and the command.

It uses only rgpr's public names. It is itself private, and may change in any release.
"""

"""`rgpr.load`, and the migrations by which it opens the files of every earlier release."""

"""What every other part needs: argument checks, precision, progress bars and safe files."""

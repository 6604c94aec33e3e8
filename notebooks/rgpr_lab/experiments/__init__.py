"""What notebooks and the command share: parameters, results files, folders and the device."""

"""This project's extension: the detectors, their sum, the fence and its certificate."""

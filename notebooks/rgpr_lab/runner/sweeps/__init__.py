"""Running a notebook for every point of a grid."""

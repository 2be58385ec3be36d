"""The choice of a path for each primitive, and its split over devices."""

"""The benchmark behind `anyhead bench`."""

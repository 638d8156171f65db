"""The search behind `anyhead tune`."""

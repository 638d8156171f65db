"""Device code that the GPU families share. Most of it creates no tensor, so Gluon can call it."""

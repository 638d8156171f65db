"""The warp-specialised Gluon family for sm_90."""

"""Context parallelism, behind `anyhead.distributed`."""

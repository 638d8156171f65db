"""How a program's registers are shared out, by its count of warpgroups that compute."""

REGISTERS = {2: (232, 40), 3: (160, 32), 4: (112, 32)}  # of a consumer's thread, and of the producer's


def at_launch(warpgroups: int) -> int:
    """Of each thread, before the producer hands most of its own over."""
    consumer, producer = REGISTERS[warpgroups]
    return (warpgroups * consumer + producer) // (warpgroups + 1)

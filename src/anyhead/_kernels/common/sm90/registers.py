"""How a CTA's registers are shared out, by its count of consumer warpgroups."""

REGISTERS = {2: (232, 40), 3: (160, 32), 4: (112, 32)}  # of a consumer's thread, and of the producer's


def at_launch(warpgroups: int) -> int:
    """Each thread's registers, before the producer gives most of its own to the consumers."""
    consumer, producer = REGISTERS[warpgroups]
    return (warpgroups * consumer + producer) // (warpgroups + 1)

"""Reads the values of a row's `when` as the planner spells them, or says why no call can have them."""

from collections.abc import Callable

from anyhead._spec.call import MAX_HEAD_DIM

When = dict[str, int | str]
KeyReader = Callable[[object], int | str]


class NeverMatches(ValueError):
    pass


def size(most: int, step: int = 1) -> Callable[[object], int]:
    def read(value: object) -> int:
        if type(value) is not int or not 1 <= value <= most or value % step:
            raise NeverMatches(f"use {f'a multiple of {step} up' if step > 1 else '1'} to {most}")
        return value

    return read


def one_of(*choices: int | str) -> KeyReader:
    def read(value: object) -> int | str:
        for choice in choices:
            if type(value) is type(choice) and value == choice:
                return choice
        raise NeverMatches(f"use {' or '.join(str(choice).lower() for choice in choices)}")

    return read


def rows(limits: tuple[int, ...], value: object) -> int | str:
    """The first of the limits that holds this many rows, or "more"."""
    if value == "more":
        return "more"
    if type(value) is not int or value < 1:
        raise NeverMatches("use a count from 1, or more")
    return next((limit for limit in limits if value <= limit), "more")


FLAG, HEAD = one_of(True, False), size(MAX_HEAD_DIM)

"""Runs a scenario with the rules as they are, and again with one rule at a time switched off."""

import dataclasses
from typing import NamedTuple
from unittest import mock

import pytest

from dejavox.thresholds import DEFAULT

HUGE = 10**12

in_force = DEFAULT
"""The thresholds that the running scenario gives to its detectors."""


class Switch(NamedTuple):
    """A module's function, or a threshold, and what stands in for it while its rule is off."""

    module: object
    name: str
    off: object

    def applied(self):
        if self.module:
            return mock.patch.object(*self)
        thresholds = dataclasses.replace(DEFAULT, **{self.name: self.off})
        return mock.patch.dict(globals(), in_force=thresholds)

    def __str__(self):
        is_number = isinstance(self.off, int | float)
        return f"{self.name}={self.off:g}" if is_number else f"without {self.name}"


def fails_without(*functions, **values):
    """The scenario must pass as it is, and must fail an assertion under each switch in turn.

    A keyword names a threshold and gives a value that disables it. A rule that is a function is
    given as a `Switch`.
    """
    switches = [*functions, *(Switch(None, name, off) for name, off in values.items())]

    def decorate(scenario):
        @pytest.mark.parametrize("switch", [None, *switches], ids=lambda s: str(s or "as it is"))
        def test(switch):
            if switch is None:
                scenario()
            else:
                with switch.applied(), pytest.raises(AssertionError):
                    scenario()

        test.__doc__, test.switches = scenario.__doc__, switches
        return test

    return decorate

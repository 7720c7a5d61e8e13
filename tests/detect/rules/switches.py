"""Runs a scenario with the rules as they are, and again with one rule at a time switched off."""

from typing import NamedTuple
from unittest import mock

import pytest

from dejavox import thresholds

HUGE = 10**12


class Switch(NamedTuple):
    """A threshold or function of a module, and what stands in for it while its rule is off."""

    module: object
    name: str
    off: object

    def __str__(self):
        is_number = isinstance(self.off, int | float)
        return f"{self.name}={self.off:g}" if is_number else f"without {self.name}"


def fails_without(*functions, **values):
    """The scenario must pass as it is, and must fail an assertion under each switch in turn.

    A keyword names a threshold and gives a value that disables it. A rule that is a function is
    given as a `Switch`.
    """
    switches = [*functions, *(Switch(thresholds, name, off) for name, off in values.items())]

    def decorate(scenario):
        @pytest.mark.parametrize("switch", [None, *switches], ids=lambda s: str(s or "as it is"))
        def test(switch):
            if switch is None:
                scenario()
            else:
                with mock.patch.object(*switch), pytest.raises(AssertionError):
                    scenario()

        test.__doc__, test.switches = scenario.__doc__, switches
        return test

    return decorate

import importlib
import inspect
import pkgutil

from dejavox.thresholds import Thresholds
from tests.detect import rules


def test_every_threshold_is_switched_off_by_some_scenario():
    switched = {
        switch.name
        for module in pkgutil.iter_modules(rules.__path__, f"{rules.__name__}.")
        for test in vars(importlib.import_module(module.name)).values()
        if inspect.isfunction(test)
        for switch in getattr(test, "switches", [])
    }
    assert [name for name in Thresholds.__dataclass_fields__ if name not in switched] == []

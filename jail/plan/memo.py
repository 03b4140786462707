"""The runners' way to `jail.plan_cache`, until they import it themselves."""

from jail.plan_cache import NO_EXTRAS, forget, make_plan

__all__ = ["NO_EXTRAS", "forget", "make_plan"]

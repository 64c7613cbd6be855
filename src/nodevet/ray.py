"""What Ray programs import: `guard` for one task, and `guard_job` for all tasks of a job. See docs/schedulers/ray.md.

It needs only the standard library, and doesn't import Ray.
"""

from nodevet.schedulers.ray.guard import guard, guard_job

__all__ = ["guard", "guard_job"]

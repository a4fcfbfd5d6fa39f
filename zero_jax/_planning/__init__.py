"""What fits, and what a step really does: by formula, and from the real compilers."""

from zero_jax._planning.formula import Estimate, estimate
from zero_jax._planning.planner import plan
from zero_jax._planning.plans import Plan
from zero_jax._planning.reports import Report, report

__all__ = ["Estimate", "Plan", "Report", "estimate", "plan", "report"]

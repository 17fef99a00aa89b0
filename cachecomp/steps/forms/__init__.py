"""The batched forms of torchvision's steps. Importing a module here registers its forms."""

from cachecomp.steps.forms import colours, containers, conversions, crops, erasing, policies, resizes, warps  # noqa: F401
from cachecomp.steps.forms.base import Form, Treatment, form_of

__all__ = ["Form", "Treatment", "form_of"]

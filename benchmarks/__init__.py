"""Scripts that measure vlmprune for its docs. They run from a checkout, and are not part of the wheel."""

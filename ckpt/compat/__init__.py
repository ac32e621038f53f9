"""torch's private API and every look at a stack frame. What a release of torch moves is mended here."""

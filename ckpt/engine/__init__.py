"""Recording a layer's forward, choosing what to keep, and rebuilding the rest. See docs/internals/engine.md."""

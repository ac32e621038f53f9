"""Recording a layer's forward, choosing what to keep, and rebuilding the rest. docs/engine.md has the rules."""

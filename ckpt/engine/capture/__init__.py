"""Recording a layer's forward as a graph."""

"""The graph, the document, the node store, reconciliation and its transport. No public names."""

"""What a layer computed: values, the nodes that make them, and what is known of operators."""

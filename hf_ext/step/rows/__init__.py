"""A step's examples, dealt to ranks and laid out as micro-batches."""

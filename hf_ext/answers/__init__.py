"""What a trained model says, and how likely it finds the right answer."""

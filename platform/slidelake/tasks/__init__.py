"""What is predicted. A task supplies the head's width, the loss and the metrics."""

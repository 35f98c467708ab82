"""What users see of the work: events, logs, progress bars, and the text in them."""

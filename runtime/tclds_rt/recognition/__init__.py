"""What every task shares: the task protocol, the inference session, enrollment and the gallery cache."""

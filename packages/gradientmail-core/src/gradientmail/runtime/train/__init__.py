"""The half of a learner that runs on the training thread, and alone touches the model."""

"""What y means for a model: the targets, the losses and the predictions of each job."""

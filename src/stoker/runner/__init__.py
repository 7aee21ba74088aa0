"""What every training job shares: the plan, the run folder, resuming, forking, ranks and the messages."""

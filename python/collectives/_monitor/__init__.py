"""Shows where a job is stuck: the stall warning, and dumps for torch's flight recorder."""

"""What the commands say about queues and their jobs. Every decision is the controller's own."""

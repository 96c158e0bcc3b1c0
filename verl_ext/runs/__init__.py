"""One run: its folder, its log, its health, and whether it may go on."""

"""What a start is checked against: the machine, its memory, and the reward."""

"""verl names a row GROUP_TRAJECTORY_TURN, where the group's name may hold underscores."""


def group_of(key: str) -> str:
    return key.rsplit("_", 2)[0]


def trajectory_of(key: str) -> str:
    """With its group, so that it is unique."""
    return key.rpartition("_")[0]


def turn_of(key: str) -> int:
    return int(key.rpartition("_")[2])


def parts_of(key: str) -> tuple[str, int, int]:
    group, trajectory, turn = key.rsplit("_", 2)
    return group, int(trajectory), int(turn)

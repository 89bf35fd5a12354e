"""Says over how many steps a run's first or last level is averaged, since one step's figure is too noisy."""


def level_window(steps: int) -> int:
    return max(1, steps // 5)

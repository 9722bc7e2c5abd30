"""Every schedule that the planners can choose, found by asking them about many shapes and cards."""

import functools
import itertools

from cuda.machines import CARDS
from specdec.backend.kernels.cuda import attention, tiles

WIDTHS = (1, 2, 4, 8, 9, 16, 17, 24, 32, 33, 48, 64, 65, 96, 128, 129, 192, 256)
BITS = (16, 8, 4)


@functools.cache
def linear_schedules(bits, cards=CARDS):
    """One for each kernel."""
    rows = (64, 576, 1024, 2048, 3072, 4096, 6144, 8192, 16384, 28672, 128256)
    shapes = itertools.product(WIDTHS, rows, [bits], (False, True), cards)
    schedules = itertools.starmap(tiles.choose_schedule, shapes)
    return list({(schedule.tile, schedule.scales_input): schedule for schedule in schedules}.values())


@functools.cache
def attention_schedules(head_size, cards=CARDS):
    shapes = itertools.product(WIDTHS, (2, 9, 16, 32, 64), [head_size], (False, True), cards)
    return sorted(set(itertools.starmap(attention.choose_schedule, shapes)))

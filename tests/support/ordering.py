"""The order of the test files, which keeps the cores busy to the end when each goes to the next free xdist worker."""

from collections import defaultdict

#: Whole files that start at once, since they would otherwise end last.
FIRST = 5
SITES = {"site", "either_site"}


def in_order(items):
    """The files that wait on processes go longest first, and between them go files that only compute."""
    files = defaultdict(list)
    for item in items:
        files[item.path].append(item)
    waiting = sorted(filter(_length, files.values()), key=_length, reverse=True)
    computing = [each for each in files.values() if not _length(each)]
    ordered = waiting[:FIRST]
    for each in waiting[FIRST:]:
        ordered += [*computing[:1], each]
        del computing[:1]
    return [item for each in ordered + computing for item in each]


def _length(file):
    return sum(6 if item.get_closest_marker("long") else bool(SITES & {*item.fixturenames}) for item in file)

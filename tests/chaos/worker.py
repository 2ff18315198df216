"""The `sluicegate` command, with a wrong clock and a backlog that is paged while still small."""

from functools import partial

from sluicegate.admission.backlog import Sizes
from sluicegate.admission.provider import Admission
from sluicegate.cli import main
from sluicegate.workflows import admission
from tests.chaos import skew

if __name__ == "__main__":
    skew.apply()
    admission.Admission = partial(Admission, sizes=Sizes(front=20, slack=10, page=20))
    main()

import pytest

from tests.reruns import assert_cells_can_be_run_again
from tests.test_notebooks import NOTEBOOKS, SHORT


@pytest.mark.parametrize("name", [each.name for each in NOTEBOOKS if each.name not in SHORT])
def test_every_cell_of_a_long_notebook_can_be_run_again(name, tmp_path):
    assert_cells_can_be_run_again(name, tmp_path)

import numpy as np
import pytest
from helpers import assert_close


@pytest.mark.parametrize("small", [1e-6, 0])
def test_a_small_wrong_row_is_not_close(small):
    want = np.array([[1.0, 1.0], [small, small]])
    with pytest.raises(AssertionError, match="row 1"):
        assert_close(want + np.array([[0], [1e-6]]), want)

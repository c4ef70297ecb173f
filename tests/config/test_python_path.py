"""`python_path`: more folders for imports."""

import pytest

from launcher import Refusal
from tests.toys import weight, write_files

RECIPE = """
    from tests.toys import Toy
    from toy_numbers import GRADIENT

    class Mine(Toy):
        def __init__(self):
            super().__init__([GRADIENT] * 2)
"""


def test_a_recipe_and_its_imports_are_found_in_the_python_path(toy):
    write_files({"code/toy_recipe.py": RECIPE, "library/toy_numbers.py": "GRADIENT = 3"})
    with pytest.raises(Refusal, match="toy_recipe"):
        toy("toy_recipe:Mine", slots=1)
    assert weight(toy("toy_recipe:Mine", "python_path=[code,library]", slots=1)) == -3

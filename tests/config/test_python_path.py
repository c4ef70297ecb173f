"""`python_path`: more folders for imports."""

from pathlib import Path

import pytest

import launcher
from launcher import Refusal
from launcher.config.targets import source_file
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


def test_a_built_in_recipe_is_found_with_a_python_path_that_leads_to_the_checkout():
    checkout = Path(launcher.__file__).parents[1]
    assert source_file("launcher.recipes.mnist:Mnist", [str(checkout)]) == source_file("launcher.recipes.mnist:Mnist")

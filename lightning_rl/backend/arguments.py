"""What argparse has no public way to do."""

import argparse
import re
from typing import Any


class FlagParser(argparse.ArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._negative_number_matcher = re.compile(r"-[\d.]")  # argparse takes -2e1 for an option.
        self.flags = self._option_string_actions.keys()

"""The checks that workers run in the background, and the repairs that follow from them."""

"""Parameter sweeps: repeated virtual-time runs of one bench with different key values.

A *point* has one value for each swept key, and a *case* is the run at one point. A *cell* is a point without
its searched key: it has one case in a grid, and a sequence of cases in a search.

The package name is plural because `hil_controller.sweep` is the public function.
"""

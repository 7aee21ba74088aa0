"""The import contract orders the packages. This covers the modules inside each, too."""

from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other_in_a_circle_even_for_type_checking():
    graph = grimp.build_graph("stoker", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "stoker.trainer" in TopologicalSorter(imports).static_order()  # A circle raises CycleError.

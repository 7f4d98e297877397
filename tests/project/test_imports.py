"""The one kind of import cycle that import-linter's contracts do not see."""

import grimp


def test_no_cycle_passes_through_a_folders_init():
    graph = grimp.build_graph("sp_attn", cache_dir=None)
    folders = [module for module in graph.modules if graph.find_children(module)]
    cycles = [
        (folder, *chain)
        for folder in folders
        for imported in graph.find_modules_directly_imported_by(folder) - {folder}
        if (chain := graph.find_shortest_chain(imported, folder))
    ]
    assert cycles == []

# Grids for hidden_regions.py, on the selected events of ttjj. The keys are those of a config, and also:
#   where    a pandas query that selects rows first
#   file     the name of a Parquet file beside this one, less its suffix, unless --events is given
#   signal   the signal region's cell, by its lower edges. By default the last cell
#   exclude  cells that take no part
jets_tags: {regions: {nj: [7, 8, 9], nb: [2, 3]}, features: [ht, pt6]}
jets_tags_2x2: {regions: {nj: [7, 8], nb: [2, 3]}, features: [ht, pt6]}
met_tags_2x2: {regions: {met: [0, 25], nb: [2, 3]}, features: [ht, pt5]}
met_ht: {regions: {met: [0, 15, 30], ht: [0, 550, 750]}, features: [pt5, pt6]}
soft_jets: {regions: {pt6: [20, 35, 45], nb: [2, 3]}, signal: {pt6: 20, nb: 3}, features: [ht, met]}
ht_window:
  where: nb == 2
  regions: {ht: [350, 450, 550, 650, 800, 1000]}
  signal: {ht: 550}
  exclude: {ht: 1000}
  features: [met, pt6]

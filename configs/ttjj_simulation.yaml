# Correct a simulation to the data in the control regions, and carry the correction into the signal region.
# The morphed columns are also written row for row, into friends/ in the output folder.
samples:
  data:
    files: [../data/ttjj/data_*.root]
  ttbar:
    files: [../data/ttjj/mc_*.root]
    role: simulation
processor: ../processors/ttjj.py:TTJets
regions:
  nj: [7, 8, 9]
  nb: [2, 3]
features: [ht, met, pt5, pt6]
method: {name: abcdnn, source: simulation}

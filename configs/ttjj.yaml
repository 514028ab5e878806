# The ABCDnn paper's study: predict all-hadronic ttbar with 9 or more jets and 3 or more b tags.
#   abcdnn run configs/ttjj.yaml -o out
samples:
  data:
    files: [../data/ttjj/data_*.root]  # paths, globs or URLs, relative to this file
processor: ../processors/ttjj.py:TTJets
regions:  # lower edges; the last bin is open, and the last cell is the blind signal region
  nj: [7, 8, 9]
  nb: [2, 3]
features:
  met: {label: '$p_T^{miss}$ [GeV]'}
  ht: {label: '$H_T$ [GeV]'}
  pt5: {label: 'Fifth jet $p_T$ [GeV]'}
  pt6: {label: 'Sixth jet $p_T$ [GeV]'}
fit: {observable: ht}
method: abcdnn
seed: 0

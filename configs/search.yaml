# A whole search: two eras, two categories, systematics and three mass points.
#   abcdnn run configs/search.yaml -o out && abcdnn limit out
name: tt
eras: {"2017": 41.5/fb, "2018": 59.8/fb}
categories: [central, forward]
samples:
  data17: {files: ../data/ttjj/data_0.root, role: data, era: "2017"}
  data18: {files: ../data/ttjj/data_1.root, role: data, era: "2018"}
  # With no era, a sample is shared by luminosity. Here one small simulation stands in for all four.
  ttH: {files: ../data/ttjj/mc_0.root, role: background, xsec: 10 fb}
  x700: {files: ../data/ttjj/mc_0.root, role: signal, xsec: 2 fb}
  x900: {files: ../data/ttjj/mc_0.root, role: signal, xsec: 2 fb}
  x1100: {files: ../data/ttjj/mc_0.root, role: signal, xsec: 2 fb}
processor: ../processors/search.py:Search
regions: {nj: [7, 8, 9], nb: [2, 3]}
features:
  ht: {bins: [200, 500, 600, 700, 800, 900, 1000, 1200, 1500, 2000], label: '$H_T$ [GeV]'}
  met: {label: '$p_T^{miss}$ [GeV]'}
systematics:
  lumi: {rate: 2.5%}
  ttH_xsec: {rate: [-9%, 6%], samples: [ttH]}
  btag: {per_era: true}  # from the processor's Weights
  jes: {shift: true}
figures: {energy: 13 TeV}
